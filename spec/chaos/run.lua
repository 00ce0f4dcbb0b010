-- Money transfers through nginx while things go wrong, and an audit afterwards. The seed fixes the transfers and
-- the order of the faults; how they interleave is up to the machine.

local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local levels = require "spec.chaos.levels"
local load = require "bench.harness.load"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local ACCOUNTS, OPENING_BALANCE = 200, 1000000
local RATE = 100 -- transfers a second, to each of the two servers

local SCHEMA = ([[
create table accounts (id int primary key, balance bigint not null);
insert into accounts select generate_series(1, %d), %d;
-- No key: a transfer that ran twice must show, not be refused.
create table transfers (id int, source int, target int, amount int);
create function transfer(id int, source int, target int, amount int) returns int language sql as $$
  select from accounts where accounts.id in ($2, $3) order by accounts.id for update;
  update accounts set balance = balance + case when accounts.id = $2 then -$4 else $4 end
    where accounts.id in ($2, $3);
  insert into transfers values ($1, $2, $3, $4) returning id
$$]]):format(ACCOUNTS, OPENING_BALANCE)

local POLICIES = {
  "return require('cistern.policy').utilization { min = 2, max = 12 }",
  "return require('cistern.policy').adaptive { min = 1, max = 12 }",
  "return function(s) return { min = 1, max = 1 + math.floor(s.time) % 9 } end",
  "return function() while true do end end",
  "this is not Lua",
}

local function start_server(url, policy)
  local locations = {}
  for _, name in ipairs { "transfer", "resize", "inspect", "collect" } do
    locations["/" .. name] = ("require('spec.chaos.bank').%s()"):format(name)
  end
  return nginx.start {
    workers = 2,
    http = "lua_check_client_abort on;",
    init = ([[assert(require("cistern").pool { name = "bank", url = %q, limit = 12, pipeline = 4, connect_timeout = 1,
      max_lifetime = 60, policy = %q, on_bad_policy = "fallback" })]]):format(url, policy),
    init_worker = "require('cistern').start()",
    locations = locations,
  }
end

-- Each is given the world and a number from 0 to 1.
local FAULTS = {}

local function fault(name, strike)
  FAULTS[#FAULTS + 1] = { name = name, strike = strike }
end

fault("backends killed", function(world, dice)
  world.database:sql(
    ("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'bank' limit %d"):format(
      1 + math.floor(dice * 8)
    )
  )
end)

fault("restarts", function(world, dice)
  world.database.child:signal(dice < 0.5 and "QUIT" or "INT")
  repeat
    cqueues.sleep(0.05 + dice / 2)
  until not world.database.child:running()
  world.database:start()
end)

fault("freezes", function(world, dice)
  world.proxy:freeze(dice < 0.5 and "existing" or nil)
  cqueues.sleep(0.2 + 2.5 * dice)
  world.proxy:thaw()
end)

fault("cuts", function(world)
  world.proxy:cut()
end)

fault("client aborts", function(world, dice)
  for _ = 1, 20 do
    local transfer = world.next_transfer()
    local pending = world.servers[dice < 0.5 and 1 or 2]:send(transfer.path)
    cqueues.sleep(dice * 0.004)
    pending:abort()
    world.reports[transfer.id] = "unknown"
  end
end)

fault("resizes", function(world, dice)
  for _, server in ipairs(world.servers) do
    load.fetch(server.port, { path = "/resize?" .. 1 + math.floor(dice * 12) })
  end
end)

fault("policy swaps", function(world, dice)
  files.write(world.policy, POLICIES[1 + math.floor(dice * #POLICIES)])
end)

-- The second server is never reloaded, so that a leak in its workers has the whole run to show.
fault("reloads", function(world)
  world.servers[1]:send_reload()
end)

-- Its own generator, so that the faults do not depend on how many transfers were drawn in between.
local function generator(seed)
  local state = seed % 2147483646 + 1
  return function()
    state = state * 48271 % 2147483647
    return (state - 1) / 2147483646
  end
end

local function strike_all(world, seconds, dice)
  local deadline, deck = process.now() + seconds, {}
  repeat
    -- Dealt from a deck, so that even a short run meets every kind.
    if #deck == 0 then
      for i, kind in ipairs(FAULTS) do
        table.insert(deck, 1 + math.floor(dice() * i), kind)
      end
    end
    local kind = table.remove(deck)
    cqueues.sleep(0.3 + dice())
    kind.strike(world, dice())
    world.struck[kind.name] = (world.struck[kind.name] or 0) + 1
  until process.now() > deadline and #deck == 0
end

local function drive(world, server, seconds)
  load.run {
    port = server.port,
    seconds = seconds,
    rate = RATE,
    even = true,
    request = world.next_transfer,
    on_response = function(transfer, response)
      local report, id = (response and response.body or ""):match "^(%l+) (%d+)"
      world.reports[transfer.id] = report or "unknown"
      if response and tonumber(id) ~= transfer.id then
        world.problem("transfer %d got the answer %q", transfer.id, response.body:sub(1, 80))
      end
    end,
  }
end

local function audit_books(world, outcome)
  local times = {}
  for _, row in ipairs(world.database:sql "select id, count(*) from transfers group by id") do
    times[tonumber(row.id)] = tonumber(row.count)
  end
  for id, report in ipairs(world.reports) do
    local found = times[id] or 0
    outcome[report] = outcome[report] + 1
    outcome.unknown_committed = outcome.unknown_committed + (report == "unknown" and found or 0)
    if found > 1 or report == "committed" and found == 0 or report == "failed" and found > 0 then
      world.problem("transfer %d was reported as %s, and is there %d times", id, report, found)
    end
  end
  local wrong = world.database:number(([[select count(*) from accounts left join (
    select move.id, sum(move.amount) from transfers, lateral (values (source, -amount), (target, amount)) move (id, amount)
    group by 1) moved using (id) where balance <> %d + coalesce(sum, 0)]]):format(OPENING_BALANCE))
  if wrong > 0 then
    world.problem("%d balances do not match their transfers", wrong)
  end
end

local function audit_pools(world)
  local whole, why = pcall(eventually, function()
    for _, server in ipairs(world.servers) do
      assert(#server:workers() == 2, "an old worker is still running")
      for _, response in pairs(server:from_each_worker "/inspect") do
        local stats = require("cjson").decode(response.body)
        assert(stats.clean and stats.busy + stats.waiting == 0, "a connection is held, or missing")
        assert(
          stats.acquired == stats.released and stats.opened - stats.closed == stats.total,
          "the counts are off"
        )
      end
    end
    assert(world.database:sessions "state <> 'idle'" == 0, "a session is not idle")
  end, { timeout = 40 })
  if not whole then
    world.problem("a pool did not end whole: %s", why)
  end
  for _, server in ipairs(world.servers) do
    server:stop "QUIT"
    for _, line in ipairs(server:problems()) do
      world.problem("nginx logged: %s", line)
    end
  end
  if not pcall(eventually, function()
    return world.database:sessions() == 0
  end) then
    world.problem "sessions outlived their servers"
  end
end

--- Returns the counts of the outcomes and of the faults, the levels, and a list of problems.
return function(seconds, seed)
  local outcome =
    { committed = 0, failed = 0, unknown = 0, unknown_committed = 0, problems = {}, faults = {} }
  local world = { reports = {}, struck = outcome.faults, policy = process.file("policy.lua", POLICIES[1]) }
  function world.problem(format, ...)
    outcome.problems[#outcome.problems + 1] = format:format(...)
  end
  local draw = generator(seed + 1)
  function world.next_transfer()
    local id, from = #world.reports + 1, math.floor(draw() * ACCOUNTS)
    local to = (from + 1 + math.floor(draw() * (ACCOUNTS - 1))) % ACCOUNTS
    world.reports[id] = "unknown"
    return {
      id = id,
      path = ("/transfer?%d,%d,%d,%d"):format(id, from + 1, to + 1, 1 + math.floor(draw() * 99)),
    }
  end
  world.database = postgres.start { settings = { max_connections = 200 } }
  world.database:sql(SCHEMA)
  world.proxy = proxies.start(world.database, { round_trip = 0.0005 })
  world.servers = { start_server(world.proxy.url, world.policy), start_server(world.proxy.url, world.policy) }

  local controller = cqueues.new()
  controller:wrap(strike_all, world, seconds, generator(seed))
  for _, server in ipairs(world.servers) do
    controller:wrap(drive, world, server, seconds)
  end
  controller:wrap(function()
    outcome.levels = levels.follow(world.servers[2], seconds)
  end)
  assert(controller:loop())
  levels.audit(outcome.levels, world.problem)
  audit_pools(world)
  audit_books(world, outcome)
  return outcome
end
