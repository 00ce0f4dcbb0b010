-- `cistern check` finds the same at whatever hour it is run.
local check = require "cistern.check"
local process = require "spec.support.process"
local testing = require "cistern.policy.testing"

local PRELUDE = [[local policy = require "cistern.policy"
local function grow(most, even_stalled)
  return function(s)
    local is_wanted = s.waiting > 0 and (even_stalled or s.throughput > 0)
    return { max = math.min(most, s.max + (is_wanted and 1 or 0)) }
  end
end
]]

-- The day is a Monday.
local function run(text, time)
  local path = process.file("policy.lua", PRELUDE .. text)
  return assert(check.run(path, { params = {} }, assert(testing.time("2026-11-02 " .. time))))
end

local function notes(report)
  return table.concat(report.notes, "\n")
end

describe("a check", function()
  for name, case in pairs {
    ["the default"] = {
      [[return policy.calendar { default = grow(40),
        { from = "01:00", to = "02:00", warm_up = "5m", cool_down = "5m", min = 4, max = 8 },
        { from = "02:05", to = "03:00", min = 4, max = 8 } }]],
      at = { "00:00", "00:54:30", "01:30", "02:03", "02:59:50" },
    },
    ["a branch of the default"] = {
      [[return policy.calendar { { from = "09:00", to = "17:00", max = 8 },
        default = function(s) return { max = s.waiting > 500 and 40 or 10 } end }]],
      at = { "09:30" },
    },
    ["a default that has one minute a day"] = {
      [[return policy.calendar { default = grow(40), { from = "00:00", to = "23:59", max = 8 } }]],
      at = { "09:30", "23:59:50" },
    },
    ["a window that a rarer one covers for a week"] = {
      [[return policy.calendar { { from = "12:00", to = "13:00", use = grow(40) },
        { from = "11-01 00:00", to = "11-08 00:00", max = 20 } }]],
      at = { "00:00", "12:30" },
    },
    ["a covered window that only holds settings"] = {
      [[return policy.calendar { { from = "12:00", to = "13:00", max = 40 },
        { from = "11-01 00:00", to = "11-08 00:00", max = 20 } }]],
      at = { "12:30" },
    },
    ["a window whose start another covers"] = {
      [[return policy.calendar { { from = "09:00", to = "10:00", max = 8 },
        { from = "09:00", to = "17:00", use = grow(40) } }]],
      at = { "09:30", "12:00" },
    },
    ["two windows of one name"] = {
      [[return policy.calendar { { name = "rush", from = "09:00", to = "10:00", use = grow(12) },
        { name = "rush", from = "15:00", to = "16:00", use = grow(40) } }]],
      at = { "00:00", "12:00" },
    },
    ["a late one of many windows"] = {
      [[local hours = {}
      for h = 0, 23 do
        hours[h + 1] = { from = ("%02d:00"):format(h), to = ("%02d:45"):format(h), use = grow(h == 20 and 40 or 12) }
      end
      return policy.calendar(hours)]],
      at = { "21:00" },
    },
    ["a window of a calendar that its first run makes"] = {
      [[local made
      return function(s)
        made = made or policy.calendar { { from = "09:00", to = "17:00", use = grow(40) } }
        return made(s)
      end]],
      at = { "00:00" },
    },
  } do
    it("finds the peak of " .. name, function()
      for _, time in ipairs(case.at) do
        local report = run(case[1], time)
        assert.same({ 40, {}, {} }, { report.peak.connections, report.failures, report.notes }, time)
      end
    end)
  end

  it("tries a calendar that is always open", function()
    local report =
      run('return policy.calendar { { name = "all", from = "00:00", to = "24:00", max = 7 } }', "12:00")
    local stalled = report.results[4]
    assert.same({ "stalled", 7, "all" }, { stalled.name, stalled.pool.max, stalled.pool.reason })
  end)

  it("blames growth in a stall on the window or the default that grows", function()
    local text = [[return policy.calendar { default = grow(20, %s),
      { name = "quiet", from = "01:00", to = "02:00", query_timeout = 5 },
      { name = "backup", from = "03:00", to = "04:00", use = grow(20, %s) } }]]
    local note = "it grows%s while the database is stalled, which cannot help\n"
      .. "it grows%s while the database is failing, which cannot help"
    for _, time in ipairs { "00:00", "03:30" } do
      assert.equal(note:format("", ""), notes(run(text:format("true", "false"), time)))
      assert.equal(
        note:format(' in "backup"', ' in "backup"'),
        notes(run(text:format("false", "true"), time))
      )
    end
  end)

  it("names the same place for a peak while its window warms up", function()
    local text = [[return policy.calendar { { name = "sale", from = "01:00", to = "02:00", warm_up = "10m",
      min = 32, max = 48 } }]]
    assert.same(run(text, "00:00").peak, run(text, "00:59").peak)
  end)

  it("gives a paced warm-up time to open its connections", function()
    local text = [[return policy.step_limit(policy.calendar {
      { from = "09:00", to = "10:00", warm_up = "10m", min = 30, max = 40 } }, 1)]]
    assert.equal("", notes(run(text, "00:00")))
  end)
end)
