-- Orders for one hot row, 2 ms from the server: the same two statements as an atomic and as a transaction.
local bench = require "bench.harness"
local cistern = require "cistern"
local cqueues = require "cqueues"
local proxy = require "spec.support.proxy"

local BUYERS, PLENTY, SCARCE = 32, 1000000, 100
local TAKE = "update stock set n = n - $2 where id = $1 and n >= $2"
local ORDER = "insert into orders (item) values ($1) returning id"

-- With no check on the stock, so that only `expect` stands between a buyer and an order too many.
local database = bench.postgres()
database:sql "create table stock (id int primary key, n int); create table orders (id serial primary key, item int)"
local link = proxy.start(database, { round_trip = 0.002 })

-- Each gives true for an order, false if it was sold out, and nil for a failure.
local function buy_in_atomic(source)
  local results, _, code = source:atomic { { TAKE, 1, 1, expect = 1 }, { ORDER, 1 } }
  if code == "unexpected_rows" then
    return false
  end
  return results and results[2][1].id > 0 or nil
end

local function buy_in_transaction(source)
  return source:transaction(function(conn)
    return assert(conn:query(TAKE, 1, 1)).affected == 1 and assert(conn:query(ORDER, 1))[1].id > 0
  end)
end

-- Buyers order until the time is up or the item is sold out. The books must then agree with what they were told.
local function sale(source, buy, stock, seconds)
  database:sql(("truncate stock, orders; insert into stock values (1, %d)"):format(stock))
  local controller, latencies, wrong = cqueues.new(), {}, 0
  local started, cpu = bench.now(), os.clock()
  for _ = 1, BUYERS do
    controller:wrap(function()
      repeat
        local asked = bench.now()
        local bought = buy(source)
        latencies[#latencies + 1] = bought and bench.now() - asked or nil
        wrong = wrong + (bought == nil and 1 or 0)
      until not bought or bench.now() - started >= seconds
    end)
  end
  assert(controller:loop())
  local run = { count = #latencies, seconds = bench.now() - started, cpu = os.clock() - cpu }
  local left, orders = database:number "select n from stock", database:number "select count(*) from orders"
  run.wrong = wrong + math.abs(orders - run.count) + math.abs(stock - left - orders) + math.max(0, -left)
  run.p50, run.p99 = bench.quantile(latencies, 0.5), bench.quantile(latencies, 0.99)
  return run
end

local function side(name, buy, sizes, view)
  local pool = assert(cistern.pool { url = link.url })
  local source = pool:with(view or {})
  local sell_out = sale(source, buy, SCARCE, 60)
  assert(sell_out.wrong == 0 and sell_out.count == SCARCE, name .. " did not sell exactly the stock")
  return {
    name = name,
    settings = bench.pool_sizes(sizes),
    run = function(seconds, setting)
      assert(pool:configure { min = setting.size, max = setting.size })
      assert(pool:wait_ready(30))
      return sale(source, buy, PLENTY, seconds)
    end,
  }
end

local results = bench.compare {
  title = "Orders for one hot row, 2 ms away",
  unit = "orders",
  side("atomic", buy_in_atomic, { 10, 16, 24 }),
  side("atomic, default pool", buy_in_atomic, { 10 }),
  side("atomic, with a key", buy_in_atomic, { 10 }, { key = "item 1" }),
  side("transaction", buy_in_transaction, { 2, 4, 10 }),
}
for _, name in ipairs { "atomic", "atomic, default pool", "atomic, with a key" } do
  bench.ratio(results[name], results.transaction)
end
