-- Records a real night of mixed work, and predicts from that recording alone two nights that it has not seen: twice the
-- traffic, and another policy. Each is then played for real. REHEARSAL narrows it, such as REHEARSAL="jam keys".
local bench = require "bench.harness"
local cjson = require "cjson"
local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"
local load = require "bench.harness.load"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"

local SECONDS = tonumber(os.getenv "BENCH_SECONDS" or "") or 32
local SALE = SECONDS / 4 -- when it starts
local ITEMS, FIRST_ORDINARY = 10000, 100
local MOST_POINTS, MOST_PERCENT = 5, 15
local NO_POLICY = "return function() end"

local SCHEMA = [[
  drop schema if exists public, cistern cascade;
  create schema public;
  create table stock as select id, 1000000 as units from generate_series(1, %d) as id;
  alter table stock add primary key (id);
  create table ledger as select 1 as total;
  create function pause(mean float8) returns bool language sql as 'select pg_sleep(mean * (0.5 + random())) is not null';
  create function buy(item int, mean float8) returns int language sql as
    'update stock set units = units - 1 where id = item; select item where pause(mean)';
  analyze]]

local BROWSE = "select id from stock where id = $1 and pause(0.01)"
local ORDER = "select buy($1, 0.05) as id"
local REPORT = "select $1::int as id from ledger where pause(0.15)"
local function counting(rows)
  return ("select $1::int as id, count(*) from generate_series(1, %d)"):format(rows)
end

-- A stream has its `rate` all night, or `sale` from the sale's start. `hot` rows get all of its calls.
local NIGHTS = {
  {
    word = "sale",
    title = "a sale on 2 rows that just keep up, and a table lock of 3 s",
    kinds = {
      browse = { sql = BROWSE, named = true },
      order = { sql = ORDER, named = true },
      report = { sql = REPORT, named = true },
    },
    streams = {
      { "browse", rate = 120 },
      { "order", rate = 10 },
      { "order", sale = 32, hot = 2 },
      { "report", rate = 20 },
    },
    lock = "begin; lock table ledger; select pg_sleep(3); commit",
    options = { max = 16 },
    policy = "return function() return { max = 8, clients = { order = { max = 2 }, report = { max = 2 } } } end",
  },
  {
    word = "jam",
    title = "2 rows jammed from the first second, with no names or keys",
    kinds = { browse = { sql = BROWSE }, order = { sql = ORDER } },
    streams = { { "browse", rate = 120 }, { "order", rate = 80, hot = 2 } },
    options = { max = 24 },
    policy = 'return require("cistern.policy").adaptive { min = 2, max = 48 }',
  },
  {
    word = "keys",
    title = "transactions with keys on 3 rows, in 4 processes that share a budget",
    workers = 4,
    kinds = {
      browse = { sql = BROWSE, named = true },
      order = { sql = "select buy($1, 0.02) as id", named = true, keyed = true, think = 0.01 },
      report = { sql = REPORT, named = true },
    },
    streams = {
      { "browse", rate = 200 },
      { "order", rate = 30 },
      { "order", sale = 120, hot = 3 },
      { "report", rate = 30 },
    },
    options = { max = 16, budget = { name = "night", total = 40 } },
    policy = [[return function()
      return { max_per_key = 1, acquire_timeout = 0.25, clients = { report = { max = 1 } } }
    end]],
  },
  {
    word = "row",
    title = "a sale on one row that keeps up, among other orders",
    kinds = { browse = { sql = BROWSE, named = true }, order = { sql = ORDER, named = true } },
    streams = { { "browse", rate = 150 }, { "order", rate = 10 }, { "order", sale = 13, hot = 1 } },
    options = { max = 20 },
    policy = "return function() return { max = 3 } end",
  },
  {
    word = "slow",
    title = "reports of very uneven length that fill the pool, and wait for no lock",
    kinds = {
      browse = { sql = BROWSE, named = true },
      report = { sql = "select $1::int as id, pg_sleep(-0.2 * ln(1 - random()))", named = true },
    },
    streams = { { "browse", rate = 100 }, { "report", rate = 10 }, { "report", sale = 70 } },
    options = { max = 10 },
    policy = "return function() return { max = 30 } end",
  },
  {
    word = "processor",
    title = "searches that use up the server's processors",
    kinds = {
      browse = { sql = counting(10000), named = true },
      search = { sql = counting(200000), named = true },
    },
    streams = { { "browse", rate = 100 }, { "search", rate = 8 }, { "search", sale = 90 } },
    options = { max = 16 },
    policy = "return function() return { clients = { search = { max = 1 } } } end",
  },
}

local database = bench.postgres { jit = "off" }
local SESSION_SECONDS = "select session_time / 1000 from pg_stat_database where datname = 'shop'"
database:sql "create database shop"

local function streams_of(night, scale)
  return tables.map(night.streams, function(stream)
    return {
      rate = function(elapsed)
        return scale * (stream.rate or elapsed >= SALE and stream.sale or 0)
      end,
      request = function()
        local item = stream.hot and math.random(stream.hot) or math.random(FIRST_ORDINARY, ITEMS)
        return { path = ("/serve?kind=%s&item=%d"):format(stream[1], item), group = stream[1] }
      end,
    }
  end)
end

-- What was served is counted by the callers, and connection-seconds by the server.
local function replay(night, case)
  local shop_url = database.url:gsub("/[^/]*$", "/shop")
  local function psql(sql)
    return { "psql", "-qXv", "ON_ERROR_STOP=1", shop_url, "-c", sql }
  end
  local function session_seconds()
    eventually(function()
      return database:number "select count(*) from pg_stat_activity where datname = 'shop'" == 0
    end)
    return database:number(SESSION_SECONDS)
  end
  process.check(psql(SCHEMA:format(ITEMS)))
  local before, lock_seconds, folder = session_seconds(), 0, process.directory("recording")
  local options =
    { url = shop_url, acquire_timeout = 1, record = folder, policy = case.policy and "policy.lua" }
  local server = nginx.start {
    workers = night.workers,
    connections = 16384,
    files = { ["policy.lua"] = case.policy },
    http = "keepalive_requests 1000000000;",
    init = ('require("bench.programs.night_app").init(%q)'):format(
      cjson.encode { options = tables.merge(night.options, options), kinds = night.kinds }
    ),
    init_worker = 'require("cistern").start()',
    locations = { ["/serve"] = 'require("bench.programs.night_app").serve()' },
  }
  local locker
  local result = load.run(tables.merge(streams_of(night, case.scale), {
    port = server.port,
    seconds = SECONDS,
    seed = case.seed,
    timeout = 60,
    connections = 32 * (night.workers or 1),
    beside = night.lock and function()
      cqueues.sleep(SECONDS / 2)
      locker = process.spawn(psql(night.lock))
      lock_seconds = tonumber(night.lock:match "pg_sleep%((.-)%)")
    end,
  }))
  assert(not server:problems()[1], server:problems()[1])
  server:stop "QUIT"
  assert(not locker or locker:wait() == 0, "the table was not locked")
  return {
    kinds = result.groups,
    connection_seconds = session_seconds() - before - lock_seconds,
    recording = folder,
  }
end

local function predict(recording, case)
  local policy = process.file("policy.lua", case.policy or NO_POLICY)
  local command =
    { "lua/bin/cistern", "simulate", policy, "--recording", recording, "--scale=" .. case.scale }
  table.move({ "--no-compare", "--json" }, 1, 2, #command + 1, command)
  return cjson.decode(process.check(process.lua(command))).policy
end

local function predicted_kind(predicted, name, kind)
  for recorded, figures in pairs(predicted.kinds) do
    if recorded == name or (not kind.named and recorded:match "^%a+ %a+" == kind.sql:match "^%a+ %a+") then
      return figures
    end
  end
  error("the rehearsal has no kind for " .. name)
end

local worst = { points = 0, percent = 0 }

local function compare(night, case, real, predicted, rows)
  for _, name in ipairs(tables.keys(night.kinds)) do
    local seen, foreseen = real.kinds[name], predicted_kind(predicted, name, night.kinds[name])
    local points = (foreseen.served / foreseen.requests - seen.served / seen.sent) * 100
    worst.points = case.is_seen and worst.points or math.max(worst.points, math.abs(points))
    local shares =
      { bench.percent(seen.served, seen.sent), bench.percent(foreseen.served, foreseen.requests) }
    rows[#rows + 1] = { case.name, name .. " served", shares[1], shares[2], ("%+.1f points"):format(points) }
  end
  local percent = (predicted.connection_seconds / real.connection_seconds - 1) * 100
  worst.percent = case.is_seen and worst.percent or math.max(worst.percent, math.abs(percent))
  local seconds = tables.map({ real.connection_seconds, predicted.connection_seconds }, bench.number)
  rows[#rows + 1] = { case.name, "connection-seconds", seconds[1], seconds[2], ("%+.1f%%"):format(percent) }
end

local wanted = os.getenv "REHEARSAL" or ""
for _, night in ipairs(NIGHTS) do
  if wanted == "" or wanted:find(night.word, 1, true) then
    local rows, recording = {}, nil
    for _, case in ipairs {
      { name = "as recorded", scale = 1, seed = 1, is_seen = true },
      { name = "twice the traffic", scale = 2, seed = 2 },
      { name = "another policy", scale = 1, seed = 1, policy = night.policy },
    } do
      local real = replay(night, case)
      recording = recording or real.recording
      compare(night, case, real, predict(recording, case), rows)
    end
    print(("\n### %s: %s\n"):format(night.word, night.title))
    bench.table({ "Night", "Figure", "Real", "Predicted", "Difference" }, rows)
  end
end

print()
bench.figure(
  ("the largest miss of a served share (target: %d points)"):format(MOST_POINTS),
  ("%.1f points"):format(worst.points)
)
bench.figure(
  ("the largest miss of connection-seconds (target: %d%%)"):format(MOST_PERCENT),
  ("%.1f%%"):format(worst.percent)
)
