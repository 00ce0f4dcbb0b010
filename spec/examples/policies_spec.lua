-- Each example policy meets the same simulated requests as a pool that has none, on the night that it is for.
local files = require "spec.support.files"
local lfs = require "lfs"
local night = require "spec.support.night"
local nights = require "spec.examples.nights"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"
local testing = require "cistern.policy.testing"

local SEEDS = { 1, 2, 3 }
-- How many times worse any kind may fare by chance.
local NOISE = { served = 1.01, latency_p99 = 1.25 }

local function policy(file)
  return { policy = paths.root .. "/examples/" .. file }
end

local function times_better(figure, before, after)
  return figure == "served" and after[figure] / before[figure] or before[figure] / after[figure]
end

local function compare(before, after, gains, costs)
  for name in pairs(tables.merge(gains, costs)) do
    assert(before.kinds[name], name .. " is no kind of this night")
  end
  for name, was in pairs(before.kinds) do
    local least = {}
    for figure, factor in pairs(tables.merge(NOISE, costs[name] or {})) do
      least[figure] = 1 / factor
    end
    for figure, factor in pairs(tables.merge(least, gains[name] or {})) do
      local is = after.kinds[name]
      local change = ("%s: %s went from %g to %g"):format(name, figure, was[figure], is[figure])
      assert(times_better(figure, was, is) >= factor, change)
    end
  end
end

local function largest_max(outcome)
  local largest = 0
  for _, period in ipairs(outcome.periods) do
    largest = math.max(largest, math.floor(period.max + 0.5))
  end
  return largest
end

describe("each example policy", function()
  it("has a night", function()
    local names = { "embed/policy.lua" }
    for name in lfs.dir(paths.root .. "/examples/policies") do
      names[#names + 1] = name:find "%.lua$" and "policies/" .. name or nil
    end
    table.sort(names)
    assert.same(names, tables.keys(nights))
  end)

  for _, file in ipairs(tables.keys(nights)) do
    local promise = nights[file]
    it(("beats a pool of the same size with no policy: %s"):format(file), function()
      assert.is_not_nil(next(promise.gains))
      for _, seed in ipairs(SEEDS) do
        local plain = night.run(promise.night, { seed = seed })
        local steered = night.run(promise.night, { seed = seed }, policy(file))
        assert.equal(largest_max(plain), largest_max(steered))
        compare(plain, steered, promise.gains, promise.costs)
      end
    end)
  end
end)

describe("double-11.lua", function()
  local FILE = "policies/double-11.lua"

  -- With no keys, orders for two rows come at twice the rate that those can take.
  local function jam(browser, buyer)
    local order = { name = "order", rate = 80, hold = 0.05, variation = 0.1, keys = 2, locks_row = true }
    return {
      at = "2026-11-11 00:00",
      timezone = "Asia/Shanghai",
      duration = 30,
      pool = { max = 24 },
      kinds = {
        tables.merge({ name = "browse", rate = 120, hold = 0.01 }, browser),
        tables.merge(order, buyer),
      },
    }
  end

  for callers, jammed in pairs {
    ["have no names"] = jam({}, {}),
    ["have the names in its rules"] = jam({ client = "browse" }, { client = "checkout" }),
    ["each have a name"] = jam(
      { client = "visitor", numbers_clients = true },
      { client = "buyer", numbers_clients = true }
    ),
  } do
    it("serves all browsing beside jammed orders, when callers " .. callers, function()
      for _, seed in ipairs(SEEDS) do
        for _, fleet in ipairs { {}, { processes = 8, budget = 48 } } do
          local kinds = night.run(jammed, fleet, { seed = seed }, policy(FILE)).kinds
          assert.equal(3600, kinds.browse.served)
          assert.is_true(kinds.browse.latency_p99 < 0.1)
          assert.is_true(kinds.order.served > 0.85 * 40 * 30)
        end
      end
    end)
  end

  it("sells more from rows that slow down as their waiters grow, with no keys", function()
    local jammed = jam({}, { client = "checkout", contention = 0.01 })
    jammed.pool = { min = 32, max = 48, acquire_timeout = 1 }
    compare(night.run(jammed), night.run(jammed, policy(FILE)), { order = { served = 1.05 } }, {})
  end)

  it("sells as many as no policy, however many items are hot", function()
    for _, items in ipairs { 1, 3, 15, 50 } do
      for _, passes_key in ipairs { true, false } do
        local jammed = jam(
          {},
          { client = "checkout", keys = items, rate = 30 * items, passes_key = passes_key }
        )
        -- With a longer timeout, a pool goes on selling from its queue after the night has ended.
        jammed.pool = { min = 32, max = 48, acquire_timeout = 1 }
        jammed.duration = items < 15 and 30 or 8
        local plain, steered = night.run(jammed).kinds.order, night.run(jammed, policy(FILE)).kinds.order
        assert(
          steered.served > 0.97 * plain.served,
          ("%d items: %d of %d"):format(items, steered.served, plain.served)
        )
      end
    end
  end)

  it("also beats a pool that keeps all of its connections open", function()
    local warm, promise = { pool = { min = 48, max = 48 } }, nights[FILE]
    local gains = tables.pick(promise.gains, { "browse", "sale order" })
    compare(night.run(promise.night, warm), night.run(promise.night, policy(FILE)), gains, promise.costs)
  end)
end)

describe("an example's caps", function()
  local JAM = { locks = { blockers = { { blocked = 30, lock = "transactionid" } } } }

  for file, sale in pairs {
    ["policies/double-11.lua"] = { time = "2026-11-10 16:30", client = "checkout", max = 32 },
    ["policies/black-friday.lua"] = { time = "2026-11-27 16:30", client = "recommendations", max = 2 },
  } do
    local function pool_with(configured)
      local pool = assert(testing.pool(policy(file).policy))
      pool.configured.clients = configured
      pool:at(sale.time, JAM)
      return pool
    end

    it("keep what the configured rules say, and end with the sale: " .. file, function()
      local pool = pool_with {
        [sale.client] = { reserve = 2, max_hold = 5, acquire_timeout = 3 },
        reports = { deny = true },
      }
      local rule = pool.settings.clients[sale.client]
      assert.same({ sale.max, 2, 5, 3 }, { rule.max, rule.reserve, rule.max_hold, rule.acquire_timeout })
      assert.is_nil(pool.settings.clients.reports)
      assert.same({}, pool:at("2026-12-24 12:00").settings.clients)
      assert.same({}, pool_with({ ["*"] = { deny = true } }).settings.clients)
    end)
  end

  it("outlast a lull in the waits, and no more", function()
    local pool = assert(testing.pool(policy("policies/double-11.lua").policy))
    pool:at("2026-11-10 16:30:00", JAM)
    pool:at("2026-11-10 16:30:02", { locks = { blockers = {} } })
    assert.equal(32, pool.settings.clients.checkout.max)
    pool:at("2026-11-10 16:30:06", { locks = { blockers = {} } })
    assert.is_nil(pool.settings.clients.checkout)
  end)
end)

describe("the guide's policy", function()
  it("gains what double-11.lua does", function()
    local source = files.read(paths.root .. "/docs/guide.md"):match "```lua\n(%-%- festival%.lua\n.-)```"
    local promise = nights["policies/double-11.lua"]
    local steered = night.run(promise.night, { policy = process.file("festival.lua", source) })
    compare(night.run(promise.night), steered, promise.gains, promise.costs)
  end)
end)

describe("the dial", function()
  local function turn(file, params, change)
    local with_policy = tables.merge(tables.merge(nights[file].night, policy(file)), change or {})
    return night.run(with_policy), night.run(with_policy, { params = params })
  end

  it("of flash-sale.lua halves a fleet's waits for the row's lock, and sells no fewer", function()
    local before, after = turn("policies/flash-sale.lua", { per_key = 1 }, { processes = 8, duration = 90 })
    compare(before, after, { ["sale order"] = { lock_seconds = 1.8 } }, {})
  end)

  it("of black-friday.lua leaves the server to shoppers", function()
    local before, after = turn("policies/black-friday.lua", { essentials_only = true })
    -- A few come before the policy's first run.
    assert.is_true(after.kinds.recommendations.served < 0.01 * after.kinds.recommendations.requests)
    assert.equal(before.kinds.browse.served, after.kinds.browse.served)
    assert.is_true(times_better("latency_p99", before.kinds.browse, after.kinds.browse) > 1.1)
  end)

  it("is ignored when it is out of range, so that the rest of the decision holds", function()
    local source = files.read(paths.root .. "/docs/guide.md"):match "```lua\n(%-%- festival%.lua\n.-)```"
    for _, path in ipairs { policy("policies/flash-sale.lua").policy, process.file("festival.lua", source) } do
      for _, value in ipairs { 0, -1, 0.5, 1e300, "many", true, {} } do
        assert.equal(2, assert(testing.pool(path, { params = { per_key = value } })):step().max_per_key)
      end
    end
  end)

  it("is undone when it is unset, in a sale or not", function()
    local function settings_after(file, params, time)
      local pool = assert(testing.pool(policy(file).policy, { params = params }))
      pool:at(time)
      pool.params = {}
      return pool:run(2).settings
    end
    for _, time in ipairs { "2026-11-27 12:05", "2026-11-28 12:05" } do
      assert.equal(2, settings_after("policies/flash-sale.lua", { per_key = 1 }, time).max_per_key)
      local rules = settings_after("policies/black-friday.lua", { essentials_only = true }, time).clients
      assert.is_nil(rules.reports and rules.reports.deny)
    end
  end)
end)

describe("618.lua", function()
  local FILE = "policies/618.lua"

  it("names the backend that blocks, and lets a brief lock be waited out", function()
    local function locked_for(duration)
      local lock = tables.merge(nights[FILE].night.locks[1], { duration = duration })
      return night.run(nights[FILE].night, policy(FILE), { duration = 40, locks = { lock } })
    end
    local brief, long = locked_for(3), locked_for(10)
    assert.same({ 1, 0, 0 }, { #brief.notes, brief.timeouts, brief.query_timeouts })
    assert.equal("backend 1 has locked prices", long.notes[2].text)
    assert.equal("618", long.notes[#long.notes].text)
  end)

  it("caps only work that the lock has stopped, within its configured rule and in the campaign", function()
    local function rules_at(time)
      local pool = assert(testing.pool(policy(FILE).policy, { time = time }))
      pool.configured.clients = { checkout = { reserve = 3 }, cart = { max = 1, acquire_timeout = 0.1 } }
      local quick, stopped = { busy = 1 }, { busy = 4, hold_mean = 0 }
      pool:run(
        5,
        { kinds = { checkout = quick, cart = quick, page = quick, report = { busy = 4, hold_mean = 4 } } }
      )
      local kinds = { checkout = stopped, cart = stopped, page = quick, report = stopped }
      local locks = { blockers = { { blocked = 8 } } }
      pool:run(8, { kinds = kinds, locks = locks })
      return pool:step({ kinds = tables.merge(kinds, { page = stopped }), locks = locks }).clients
    end
    local rules = rules_at "2026-06-10 12:00"
    assert.same({ "cart", "checkout" }, tables.keys(rules))
    assert.same(
      { 3, 3, 0.25 },
      { rules.checkout.reserve, rules.checkout.max, rules.checkout.acquire_timeout }
    )
    assert.same({ max = 1, acquire_timeout = 0.1 }, rules.cart)
    assert.same({}, rules_at "2026-07-10 12:00")
  end)
end)

describe("by-hand.lua", function()
  it("lifts its cap when the query is quick again", function()
    local notes = night.run(nights["policies/by-hand.lua"].night, policy "policies/by-hand.lua").notes
    assert.same({ "slow work is capped", "all is well", 2 }, { notes[1].text, notes[2].text, #notes })
  end)

  local function rule_for_slow_search(configured, browse_hold)
    local pool = assert(testing.pool(policy("policies/by-hand.lua").policy))
    pool.configured.clients = configured
    pool:run(5, { kinds = { browse = { throughput = 100 }, search = { throughput = 40 } } })
    local browse = { throughput = 100, hold_mean = browse_hold }
    pool:run(5, { kinds = { browse = browse, search = { throughput = 40, hold_mean = 1 } } })
    return pool.settings.clients.search
  end

  it("leaves slow work alone while it slows no other", function()
    assert.same({ max = 4 }, rule_for_slow_search(nil, 0.03))
    assert.is_nil(rule_for_slow_search(nil, 0.01))
  end)

  it("loosens no configured rule", function()
    assert.is_nil(rule_for_slow_search({ ["*"] = { max = 1 } }, 0.03))
    assert.same({ max = 1 }, rule_for_slow_search({ search = { max = 1 } }, 0.03))
    assert.same({ max = 6, reserve = 6 }, rule_for_slow_search({ search = { reserve = 6 } }, 0.03))
  end)
end)
