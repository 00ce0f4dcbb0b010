-- Batches, streams and the statement cache, from a plain Lua 5.4 script.
local bench = require "bench.harness"
local cistern = require "cistern"
local process = require "spec.support.process"

local ORDERS = 100000

local database = bench.postgres { autovacuum = "off" }

local function make_tables()
  database:sql(([[
    drop table if exists orders, customers;
    create table customers as select id, 'customer ' || id as name from generate_series(0, 999) as id;
    create table orders as select id, id %% 1000 as customer_id, 0 as revision from generate_series(1, %d) as id;
    alter table customers add primary key (id);
    alter table orders add primary key (id);
    analyze]]):format(ORDERS))
end

local function run_job(job, count)
  make_tables()
  local run =
    bench.measure(process.lua { bench.sources .. "bulk.lua", database.url, job, count, timeout = 600 })
  assert(run.wrong == 0, job .. " gave a wrong result")
  return run
end

local function updates(name, job)
  return {
    name = name,
    run = function()
      return run_job(job, ORDERS)
    end,
  }
end

local results = bench.compare {
  title = "100,000 order updates in one transaction",
  unit = "updates",
  rounds = 3,
  warm_up = false,
  updates("batch", "batch"),
  updates("one at a time, unprepared", "one_by_one"),
}
bench.ratio(results.batch, results["one at a time, unprepared"])
bench.figure("the process's peak", bench.megabytes(results.batch.peak))
bench.figure("the same for a million updates", bench.megabytes(run_job("batch", 10 * ORDERS).peak))

print "\n### Streaming 10 million rows\n"
local stream = run_job("stream", 10000000)
bench.figure("rows a second", bench.number(stream.count / stream.seconds))
bench.figure("the process's peak", bench.megabytes(stream.peak))

local function order_lookups(name, statement_cache)
  local sql =
    "select orders.id, name from orders join customers on customers.id = customer_id where orders.id = $1"
  local pool = assert(cistern.pool { url = database.url, statement_cache = statement_cache })
  return {
    name = name,
    run = function(seconds)
      return bench.repeated(seconds, function()
        local id = math.random(ORDERS)
        return assert(pool:query(sql, id))[1].name == "customer " .. id % 1000
      end)
    end,
  }
end

results = bench.compare {
  title = "Order lookups, with one join",
  unit = "queries",
  rounds = 3,
  seconds = 1,
  order_lookups("statement cache on", nil),
  order_lookups("statement cache off", 0),
}
bench.ratio(results["statement cache on"], results["statement cache off"])
