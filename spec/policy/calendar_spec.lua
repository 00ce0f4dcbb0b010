local policy = require "cistern.policy"
local testing = require "cistern.policy.testing"

local function pool_of(calendar, options)
  options = options or {}
  options.timezone = calendar.timezone
  return assert(testing.pool(policy.calendar(calendar), options))
end

-- `expected` alternates times and whether the window is open then.
local function assert_open(window, expected)
  window.max = 33
  local pool = pool_of { timezone = window.timezone, window }
  for i = 1, #expected, 2 do
    assert.equal(expected[i + 1] and 33 or 10, pool:at(expected[i]).max, expected[i])
  end
end

describe("a calendar's window", function()
  it("comes daily, and across midnight", function()
    assert_open({ from = "11:30", to = "13:00:30" }, {
      "2026-03-02 11:29:59",
      false,
      "2026-03-02 11:30",
      true,
      "2026-03-02 13:00:29",
      true,
      "2026-03-02 13:00:30",
      false,
      "2026-03-03 12:00",
      true,
    })
    assert_open({ from = "23:00", to = "1:00" }, {
      "2026-12-31 23:00",
      true,
      "2027-01-01 00:59",
      true,
      "2027-01-01 01:00",
      false,
    })
  end)

  it("sizes replicas while it is open, and then gives each its configured size back", function()
    local sizes = { ["*"] = { min = 12, max = 30 }, [2] = { max = 20 } }
    local pool = pool_of { { from = "10:00", to = "11:00", replicas = sizes } }
    local function maxima(time)
      local figures = { replicas = { {}, {} } }
      local replicas = pool:at(time, figures):sample(figures).replicas
      return { replicas[1].min, replicas[1].max, replicas[2].max }
    end
    assert.same({ 12, 30, 20 }, maxima "2026-03-02 10:30")
    assert.same({ 2, 10, 10 }, maxima "2026-03-02 11:30")
  end)

  it("may last the whole week", function()
    assert_open(
      { from = "Mon 00:00", to = "Sun 24:00" },
      { "2026-03-02 00:00", true, "2026-03-08 23:59", true }
    )
  end)

  it("comes weekly, by the day on which it starts", function()
    assert_open({ from = "22:00", to = "02:00", days = "Fri - Sun" }, {
      "2026-03-06 01:00",
      false,
      "2026-03-06 22:00",
      true,
      "2026-03-09 01:00",
      true,
      "2026-03-09 22:00",
      false,
    })
    assert_open({ from = "friday 18:00", to = "Mon 06:00" }, {
      "2026-03-06 17:59",
      false,
      "2026-03-08 12:00",
      true,
      "2026-03-09 06:00",
      false,
      "2026-03-13 18:00",
      true,
    })
  end)

  it("comes yearly: across New Year, on leap days, and on a weekday", function()
    assert_open({ from = "12-31 20:00", to = "01-01 03:00" }, {
      "2027-01-01 02:59",
      true,
      "2027-01-01 03:00",
      false,
      "2027-12-31 20:00",
      true,
    })
    assert_open({ from = "02-29 00:00", to = "02-29 24:00" }, {
      "2027-03-01 12:00",
      false,
      "2028-02-29 12:00",
      true,
      "2100-03-01 12:00",
      false,
      "2104-02-29 12:00",
      true,
    })
    assert_open({ from = "11-23 00:00", to = "11-24 06:00", weekday = "Fri" }, {
      "2026-11-23 12:00",
      false,
      "2026-11-27 00:00",
      true,
      "2026-11-28 05:59",
      true,
      "2029-11-23 12:00",
      true,
    })
  end)

  it("comes once, however its date is spelt", function()
    for _, from in ipairs { "2026-06-18 00:00", "2026/6/18 0:00", "2026-06-18T00:00:00", " 2026-06-18  00:00 " } do
      assert_open({ from = from, to = "2026-06-19 00:00" }, {
        "2026-06-17 23:59",
        false,
        "2026-06-18 00:00",
        true,
        "2027-06-18 12:00",
        false,
      })
    end
  end)

  it("follows daylight saving", function()
    local pool = assert(testing.pool(policy.calendar {
      timezone = "America/New_York",
      { from = "02:30", to = "04:00", max = 33 },
      { from = "01:10", to = "01:20", max = 22 },
    }))
    assert.equal(33, pool:at("2026-03-07 07:30").max)
    -- 02:30 does not exist on the 8th of March, and 01:10 comes twice on the 1st of November.
    assert.equal(10, pool:at("2026-03-08 07:29").max)
    assert.equal(33, pool:at("2026-03-08 07:30").max)
    assert.equal(10, pool:at("2026-03-08 08:00").max)
    assert.equal(22, pool:at("2026-11-01 05:10").max)
    assert.equal(22, pool:at("2026-11-01 06:19").max)
    assert.equal(10, pool:at("2026-11-01 06:20").max)
  end)

  it("is found again when the clock is set back", function()
    assert_open({ from = "2026-06-18 00:00", to = "2026-06-19 00:00" }, {
      "2030-01-01 00:00",
      false,
      "2026-06-18 12:00",
      true,
    })
  end)
end)

describe("policy.calendar", function()
  it("reverts all that a window set, to the configuration as it then is", function()
    local rules = { reports = { deny = true } }
    local pool =
      pool_of { { name = "sale", from = "12:00", to = "13:00", min = 20, pipeline = 8, clients = rules } }
    assert.is_nil(pool:step())
    pool:at "2026-01-01 12:00"
    assert.same({ 20, 20, 8, "sale" }, { pool.min, pool.max, pool.settings.pipeline, pool.reason })
    assert.same(rules, pool.settings.clients)
    pool:at "2026-01-01 13:00"
    assert.same({ 2, 10, 1, "sale ended" }, { pool.min, pool.max, pool.settings.pipeline, pool.reason })
    assert.same({}, pool.settings.clients)
    assert.is_nil(pool:step())
    pool.configured.max = 12
    assert.equal(12, pool:step().max)
  end)

  it("repeats a revert until a run has succeeded", function()
    local calendar = policy.calendar {
      { name = "sale", from = "12:00", to = "13:00", clients = { reports = { deny = true } } },
    }
    local pool = assert(testing.pool(function(s)
      local decision = calendar(s)
      return s.params.is_bad and { max_per_key = 0 } or decision
    end))
    pool:at("2026-01-01 12:59:59").params = { is_bad = true }
    for _ = 1, 3 do
      assert.is_false((pcall(pool.step, pool)))
    end
    pool.params = {}
    assert.same({ {}, "sale ended" }, { pool:step().clients, pool.reason })
    assert.is_nil(pool:step())
  end)

  it("gives the pool back to a default that builds on the size it sees", function()
    local pool = pool_of {
      default = function(s)
        return { max = s.max + 1 }
      end,
      { from = "12:00", to = "13:00", min = 30, max = 60 },
    }
    assert.equal(11, pool:at("2026-01-01 11:00").max)
    assert.equal(60, pool:at("2026-01-01 12:00").max)
    assert.same({ 2, 12 }, { pool:at("2026-01-01 13:00").min, pool.max })
  end)

  it("lets the rarer of two windows win, and then the first", function()
    local pool = pool_of {
      { name = "lunch", from = "11:00", to = "13:00", max = 11 },
      { name = "noon", from = "12:00", to = "14:00", max = 12 },
      { name = "festival", from = "11-11 00:00", to = "11-12 00:00", max = 13 },
    }
    assert.equal("lunch", pool:at("2026-11-10 12:30").reason)
    assert.equal("noon", pool:at("2026-11-10 13:30").reason)
    assert.equal("festival", pool:at("2026-11-11 12:30").reason)
  end)

  it("opens connections at a steady pace before the doors, and closes them gradually after", function()
    local use = policy.adaptive { min = 42, max = 62 }
    local window =
      { name = "sale", from = "12:00", to = "12:05", warm_up = "10m", cool_down = "10m", use = use }
    local pool = pool_of { default = policy.adaptive { min = 2, max = 8 }, window }
    assert.equal(2, pool:at("2026-01-01 11:49").min)
    local at = {}
    for second = 1, 27 * 60 do
      local before = pool.min
      pool:step()
      assert.is_true(math.abs(pool.min - before) <= 1)
      at[second / 60] = { pool.min, pool.reason }
    end
    assert.same({ 22, "warming up for sale" }, at[5])
    assert.same({ 42, "warming up for sale" }, at[9])
    assert.equal(62, at[11][1])
    assert.matches("^sale", at[13][2])
    assert.same({ 32, "cooling down after sale" }, at[21])
    assert.equal(2, at[27][1])
  end)

  it("warms up no further than a window's own max", function()
    local use = policy.adaptive { min = 8, max = 48 }
    local pool = pool_of { { from = "12:00", to = "14:00", warm_up = "1m", max = 20, use = use } }
    assert.equal(20, pool:at("2026-01-01 11:59:59").min)
    assert.same({ 20, 20 }, { pool:step().min, pool.max })
  end)

  it("warms up to the limit for a policy that is given no max", function()
    local window = { from = "12:00", to = "14:00", warm_up = "10m", use = policy.adaptive { min = 24 } }
    local pool = pool_of({ window }, { limit = 40 })
    assert.equal(24, pool:at("2026-01-01 11:59").min)
    assert.equal(40, pool:run(55).min)
    assert.equal(40, pool:run("10m").min)
    assert.equal(24, pool:run("6m").min)
  end)

  for _, name in ipairs { "adaptive", "littles_law", "utilization" } do
    it(("keeps what it warmed up for %s open until the rush has had time to come"):format(name), function()
      local use = policy[name] { min = 8, max = 48 }
      local pool = pool_of { { from = "23:50", to = "02:00", warm_up = "10m", use = use } }
      assert.equal(8, pool:at("2026-01-01 23:49").min)
      assert.equal(48, pool:run(55).min)
      assert.same({ 48, 48 }, { pool:run("12m").min, pool.max })
      assert.equal(8, pool:run("5m").min)
    end)
  end

  it("bounds a window's policy by its sizes, and names both in the reason", function()
    local function greedy()
      return { max = 60, reason = "more" }
    end
    local pool = pool_of { { name = "sale", from = "00:00", to = "24:00", min = 4, max = 20, use = greedy } }
    assert.same({ min = 4, max = 20, reason = "sale: more" }, pool:step())
  end)

  for cause, calendar in pairs {
    ['unknown time zone "Asia/Shanghi"'] = { timezone = "Asia/Shanghi" },
    ['unknown key "timzone"; did you mean "timezone"'] = { timzone = "UTC" },
    ['window "a": unknown key "warmup"; did you mean "warm_up"'] = { { name = "a", warmup = 1 } },
    ['window 1: from = "02-30 10:00": month 2 has no day 30'] = { { from = "02-30 10:00" } },
    ["month 2 has no day 29"] = { { from = "2027-02-29 10:00" } },
    ["the month comes before the day"] = { { from = "24-12 10:00" } },
    ['"11/12 10:00": expected'] = { { from = "11/12 10:00" } },
    ['"11-11": expected'] = { { from = "11-11" } },
    ["no such time of day"] = { { from = "24:01" } },
    ["needs both from and to"] = { { from = "10:00" } },
    ["from is daily and to is yearly"] = { { from = "10:00", to = "11-11 11:00" } },
    ["from and to are the same"] = { { from = "10:00", to = "10:00" } },
    ["to is not after from"] = { { from = "2026-02-02 10:00", to = "2026-02-01 10:00" } },
    ['"Fry" is not a day'] = { { days = "Mon-Fry" } },
    ["min (9) is above max (8)"] = { { min = 9, max = 8 } },
    ["warm_up"] = { { warm_up = "ten minutes" } },
    ["use must be a policy"] = { { use = {} } },
    ["priorty"] = { { clients = { a = { priorty = 1 } } } },
    ["item 1 is nil"] = { nil, { from = "10:00", to = "11:00" } },
  } do
    it("refuses at load: " .. cause, function()
      assert.matches(cause, select(2, pcall(policy.calendar, calendar)), 1, true)
    end)
  end
end)
