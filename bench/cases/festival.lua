-- A sale offers a few hot rows twice the orders that they can take, beside browsing and ordinary orders.
-- FESTIVAL narrows it to some workloads, counts of processes and sides, such as FESTIVAL="slow 8 keys pgmoon".
local bench = require "bench.harness"
local cjson = require "cjson"
local cqueues = require "cqueues"
local http = require "bench.harness.http"
local load = require "bench.harness.load"
local lookups = require "bench.harness.lookups"
local nginx = require "spec.support.nginx"
local pgbouncer = require "spec.support.pgbouncer"

local SECONDS = tonumber(os.getenv "BENCH_SECONDS" or "") or 5
local CALM = 1.5 -- before the sale, unmeasured
local PATIENCE = 1
local ITEMS, STOCK = 10000, 1000000
local FIRST_ORDINARY, LAST_ORDINARY = 100, ITEMS - 100
local CLIENT_CONNECTIONS = 32 -- for each worker, so that each is dealt about as many

-- An order holds its item's row for `order` seconds, and a page of the catalogue takes `page`. It is
-- one statement, or else a transaction that holds the row over a round trip more.
local WORKLOADS = {
  {
    word = "slow",
    hot_rows = 2,
    order = 0.05,
    page = 0.01,
    browsing = 120,
    ordinary = 20,
    in_transaction = true,
  },
  { word = "quick", hot_rows = 3, order = 0.004, page = 0.002, browsing = 300, ordinary = 50 },
  {
    word = "quick-transactions",
    hot_rows = 3,
    order = 0.004,
    page = 0.002,
    browsing = 300,
    ordinary = 50,
    in_transaction = true,
  },
  -- Its pages are plain reads, so that they can travel together.
  { word = "lookups", hot_rows = 2, order = 0.05, browsing = 3000, ordinary = 20, in_transaction = true },
}

local FLEETS = {
  { word = "1", workers = 1, connections = 24 },
  { word = "8", workers = 8, connections = 48 },
}

local SCHEMA = [[
  drop schema if exists public, cistern cascade;
  create schema public;
  create table stock (id integer primary key, price integer not null, units integer not null);
  insert into stock select id, id %% 97, %d from generate_series(1, %d) as id;
  %s;
  create table orders (id bigint generated always as identity primary key, item integer not null);
  create function charge() returns trigger language plpgsql as 'begin perform pg_sleep(%g); return null; end';
  create trigger charge after insert on orders execute function charge();
  analyze]]

local SLOW_PAGES =
  "create view catalogue as select id, price from stock where (select pg_sleep(%g)) is not null"
local PLAIN_PAGES =
  "create table catalogue as select id, price from stock; alter table catalogue add primary key (id)"

local MISCOUNTED = [[
  select count(*) from stock left join (select item as id, count(*) as sold from orders group by item) as sales
  using (id) where units + coalesce(sold, 0) <> %d]]

-- A peer that closes connections and opens others can be ahead of the backends that are to end.
local database = bench.postgres { max_connections = 1000 }

local function on_cistern(fields)
  return function(fleet)
    fields.options = {
      url = database.url,
      max = FLEETS[1].connections,
      acquire_timeout = PATIENCE,
      group_reads = not fields.apart,
      budget = fleet.workers > 1 and { name = "festival", total = fleet.connections } or nil,
    }
    return fields
  end
end

local function on_pgmoon(server, pool_size)
  local options = server:address()
  options.pool_size, options.backlog = pool_size, 4096
  return { driver = "pgmoon", options = options, patience = PATIENCE }
end

local function pgmoon_alone(fleet)
  return on_pgmoon(database, math.floor(fleet.connections / fleet.workers))
end

-- nginx lets every caller through, so that all of them wait in PgBouncer's one queue.
local function behind_pgbouncer(fleet)
  local bouncer = pgbouncer.start(database, {
    default_pool_size = fleet.connections,
    query_wait_timeout = PATIENCE,
    max_client_conn = 8192,
    listen_backlog = 4096,
  })
  local choice = on_pgmoon(bouncer, 4096)
  choice.behind_pgbouncer = true
  return choice, bouncer
end

local SIDES = {
  { word = "defaults", name = "cistern's defaults", choose = on_cistern { driver = "cistern" } },
  { word = "apart", name = "group_reads = false", choose = on_cistern { driver = "cistern", apart = true } },
  {
    word = "names",
    name = "a name for each caller",
    choose = on_cistern { driver = "cistern", names = true },
  },
  { word = "adapter", name = "the pgmoon adapter", choose = on_cistern { driver = "adapter" } },
  { word = "keys", name = "cistern with keys", choose = on_cistern { driver = "cistern", keys = true } },
  { word = "pgmoon", name = "pgmoon", choose = pgmoon_alone, skip = lookups.NO_PGMOON },
  {
    word = "pgbouncer",
    name = "pgmoon behind PgBouncer",
    choose = behind_pgbouncer,
    skip = lookups.NO_PGMOON or not bench.has "pgbouncer" and "PgBouncer is not installed",
  },
}

-- The entries that FESTIVAL names, or all of them if it names none.
local function chosen(entries, words)
  local named = {}
  for _, entry in ipairs(entries) do
    named[#named + 1] = words[entry.word] and entry or nil
    words[entry.word] = nil
  end
  return #named > 0 and named or entries
end

---Runs `visit(port)` on a fresh shop, and checks the books against the count of orders that it returns first.
local function with_shop(workload, fleet, side, visit)
  database:sql(
    SCHEMA:format(
      STOCK,
      ITEMS,
      workload.page and SLOW_PAGES:format(workload.page) or PLAIN_PAGES,
      workload.order
    )
  )
  local choice, bouncer = side.choose(fleet)
  choice.in_transaction = workload.in_transaction
  local server = nginx.start {
    workers = fleet.workers,
    connections = 16384,
    lua_path = lookups.PGMOON_PATH,
    http = "keepalive_requests 1000000000; lua_socket_log_errors off;",
    init = ('require "cistern"; require("bench.programs.festival_app").init(%q)'):format(
      cjson.encode(choice)
    ),
    init_worker = 'require("cistern").start()',
    locations = {
      ["/browse"] = 'require("bench.programs.festival_app").browse()',
      ["/order"] = 'require("bench.programs.festival_app").order()',
    },
  }
  local visited, confirmed, figures = pcall(visit, server.port)
  local problem = server:problems()[1] or not visited and confirmed
  assert(not problem, ("%s: %s"):format(side.name, problem))
  server:stop "QUIT"
  if bouncer then
    bouncer:stop()
  end
  local stored = database:number "select count(*) from orders"
  assert(confirmed > 0 and stored == confirmed, ("%d orders stored, %d confirmed"):format(stored, confirmed))
  assert(database:number(MISCOUNTED:format(STOCK)) == 0, "stock and orders do not add up")
  return figures
end

-- Orders a second with nothing else to do. Two callers to a row keep it locked, and more only contend.
local function capacity(workload)
  return with_shop(workload, FLEETS[1], SIDES[1], function(port)
    local loop, client = cqueues.new(), http.client(port, {})
    local from = bench.now() + 0.5
    local to, confirmed, counted = from + math.min(SECONDS, 3), 0, 0
    for caller = 1, 2 * workload.hot_rows do
      loop:wrap(function()
        local request = { path = "/order?item=" .. caller % workload.hot_rows + 1 }
        while bench.now() < to do
          assert(assert(client:fetch(request)).status == 200, "an order failed")
          local now = bench.now()
          confirmed, counted = confirmed + 1, counted + (now > from and now <= to and 1 or 0)
        end
      end)
    end
    assert(loop:loop())
    client:close()
    return confirmed, counted / (to - from)
  end)
end

local function stream(group, handler, rate, first, last)
  return {
    rate = rate,
    request = function(index, elapsed)
      return {
        path = ("/%s?item=%d&user=%d"):format(handler, math.random(first, last), index),
        group = elapsed >= CALM and group or nil,
        is_order = handler == "order",
      }
    end,
  }
end

local function check_spread(answers, workers, sent)
  local reached = 0
  for _, count in pairs(answers) do
    reached = reached + (count >= sent / workers / 3 and 1 or 0)
  end
  assert(reached == workers, ("the load was spread over %d of %d workers"):format(reached, workers))
end

local function sale(workload, fleet, side, offered)
  return with_shop(workload, fleet, side, function(port)
    local confirmed, hot_in_time, answers = 0, 0, {}
    local result = load.run {
      stream("browsing", "browse", workload.browsing, 1, LAST_ORDINARY),
      stream("ordinary", "order", workload.ordinary, FIRST_ORDINARY, LAST_ORDINARY),
      stream("hot", "order", function(elapsed)
        return elapsed >= CALM and offered or 0
      end, 1, workload.hot_rows),
      port = port,
      seconds = CALM + SECONDS,
      timeout = 60,
      connections = CLIENT_CONNECTIONS * fleet.workers,
      on_response = function(request, response, latency, due)
        local worker = assert(response, "a request was lost").headers["x-worker"]
        answers[worker] = (answers[worker] or 0) + 1
        if response.status == 200 and request.is_order then
          confirmed = confirmed + 1
          -- What the queue gives up after the sale's end would count as more than the rows can do.
          hot_in_time = hot_in_time + (request.group == "hot" and due + latency <= CALM + SECONDS and 1 or 0)
        end
      end,
    }
    check_spread(answers, fleet.workers, result.sent)
    result.hot_rate = hot_in_time / SECONDS
    return confirmed, result
  end)
end

local function compare(workload, fleet, sides)
  local most, rows, lag = capacity(workload), {}, 0
  print(
    ("\n### %s: %d rows that take %s orders a second, in %s with %d connections\n"):format(
      workload.word,
      workload.hot_rows,
      bench.number(most),
      fleet.workers == 1 and "one process" or fleet.workers .. " processes",
      fleet.connections
    )
  )
  for _, side in ipairs(sides) do
    if side.skip then
      print(("Skipped %s: %s"):format(side.name, side.skip))
    else
      local result = sale(workload, fleet, side, 2 * most)
      local browsing, ordinary = result.groups.browsing, result.groups.ordinary
      lag = math.max(lag, result.lag)
      rows[#rows + 1] = {
        side.name,
        bench.percent(browsing.served, browsing.sent),
        bench.time(browsing.p99),
        bench.percent(ordinary.served, ordinary.sent),
        bench.time(ordinary.p99),
        bench.percent(result.hot_rate, most),
      }
    end
  end
  bench.table({ "", "browsing", "p99", "ordinary orders", "p99", "hot rows' capacity" }, rows)
  print()
  bench.figure("the load generator's lateness, p99", bench.time(lag))
end

local words = {}
for word in (os.getenv "FESTIVAL" or ""):gmatch "%S+" do
  words[word] = true
end
local workloads, fleets, sides = chosen(WORKLOADS, words), chosen(FLEETS, words), chosen(SIDES, words)
assert(not next(words), ("FESTIVAL: %q is no workload, count of processes or side"):format(next(words)))
for _, workload in ipairs(workloads) do
  for _, fleet in ipairs(fleets) do
    compare(workload, fleet, sides)
  end
end
