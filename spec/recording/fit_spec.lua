-- What a rehearsal takes from made-up recordings. Real ones are in predictions_spec.lua.
local cjson = require "cjson"
local process = require "spec.support.process"
local recordings = require "spec.support.recordings"

local START = recordings.START
local BROWSE = { arrivals = 100, hold = 0.01 }
local OPTIONS = { min = "2", max = "24", acquire_timeout = "1" }

local function record(fields)
  fields.seconds, fields.options = fields.seconds or 30, fields.options or OPTIONS
  return (recordings.write(fields))
end

local function always(kinds)
  return function()
    return { kinds = kinds }
  end
end

local function run(folder, decision, ...)
  local policy = process.file("policy.lua", ("return function() return { %s } end"):format(decision or ""))
  return process.run(
    process.lua { "lua/bin/cistern", "simulate", policy, "--recording", folder, "--no-compare", "--json", ... }
  )
end

local function rehearse(...)
  local ran = run(...)
  assert.equal(0, ran.status, ran.errors)
  local result = cjson.decode(ran.output)
  result.said = table.concat(result.caveats, "\n") .. ran.errors
  return result
end

local function served(result, name)
  return result.policy.kinds[name].served / result.policy.kinds[name].requests
end

describe("a rehearsal from a recording", function()
  it("has its traffic, its date, its processes and its settings", function()
    local clients = { reports = { max = "1" } }
    local second = always { browse = BROWSE, reports = { arrivals = 10, hold = 0.4 } }
    local folder = record { second = second, clients = clients }
    record { folder = folder, second = second, clients = clients, host = "feedbeef" }
    local result = rehearse(folder)
    assert.same(
      { 2, "2026-11-11T00:00:00Z", 30 },
      { result.processes, result.trace.start, result.trace.duration }
    )
    assert.same({ 6000, 0 }, { result.policy.kinds.browse.served, result.policy.kinds.browse.refused })
    assert.near(0.25, served(result, "reports"), 0.02)
    assert.equal("", result.said)
  end)

  it("counts the processes before and after a reload once", function()
    local folder = record { second = always { browse = BROWSE }, seconds = 16 }
    record { folder = folder, second = always { browse = BROWSE }, start = START + 15, seconds = 15 }
    assert.equal(1, rehearse(folder).processes)
  end)

  it("scales, and moves its peak", function()
    local folder = record {
      second = function(t)
        return { kinds = { browse = { arrivals = t == 20 and 900 or 100, hold = 0.01 } } }
      end,
    }
    local result = rehearse(folder, nil, "--scale=2", "--peak-at=2027-06-18 00:00")
    assert.same(
      { 7600, 1800, "2027-06-17T23:59:40Z" },
      { result.trace.requests, result.trace.peak_rate, result.trace.start }
    )
    assert.matches("beyond what the recording can speak for: 2 times.*never reached its limit", result.said)
  end)

  describe("of a kind that is slower in a sale", function()
    local function night(sale)
      return record {
        second = function(t)
          return { kinds = { browse = BROWSE, order = t < 10 and { arrivals = 10, hold = 0.05 } or sale } }
        end,
      }
    end

    it("finds the rows, if its calls are slower in company", function()
      local sale = { arrivals = 30, hold = 0.125, least_hold = 0.05, variation = 0.6 }
      sale.company, sale.company_deviation, sale.correlation = 3.75, 2.5, 0.7
      -- Two rows take 40 a second: 800 of the sale's 1,800, beside the 300 before it.
      assert.near(1100 / 2100, served(rehearse(night(sale), nil, "--scale=3"), "order"), 0.05)
    end)

    it("finds none if they are not", function()
      local sale = { arrivals = 30, hold = 0.125, least_hold = 0.05, variation = 0.6 }
      sale.company, sale.company_deviation, sale.correlation = 3.75, 2, 0
      assert.equal(1, served(rehearse(night(sale), nil, "--scale=3"), "order"))
      -- Two connections serve 16 a second.
      assert.near(
        (100 + 336) / 700,
        served(rehearse(night(sale), "clients = { order = { max = 2 } }"), "order"),
        0.03
      )
    end)

    it("takes hot keys for rows", function()
      local sale = { arrivals = 30, hold = 0.07, least_hold = 0.05, keyed = 1, hot = 1, hot_keys = 2 }
      assert.near(1140 / 2100, served(rehearse(night(sale), "max_per_key = 8", "--scale=3"), "order"), 0.03)
    end)

    it("does not, if calls with one key ran side by side", function()
      local sale = { arrivals = 30, hold = 0.05, variation = 0.125, keyed = 1, hot = 1, hot_keys = 2 }
      sale.company, sale.company_deviation, sale.correlation = 0.5, 0.5, 0
      assert.equal(1, served(rehearse(night(sale), "max_per_key = 8", "--scale=3"), "order"))
    end)
  end)

  it("finds the server's capacity where every kind slowed, so that capping one relieves another", function()
    local folder = record {
      second = function(t)
        local search = { arrivals = 100, released = 38, rejected = 62, hold = 0.5, company = 19 }
        local calm = { browse = { arrivals = 100, hold = 0.001 }, search = { arrivals = 8, hold = 0.05 } }
        return { kinds = t < 10 and calm or { browse = { arrivals = 100, hold = 0.01 }, search = search } }
      end,
    }
    local plain, capped = rehearse(folder), rehearse(folder, "clients = { search = { max = 2 } }")
    assert.near(2, plain.model.capacity, 0.1)
    assert.near(served(plain, "search"), served(capped, "search"), 0.03)
    assert.is_true(capped.policy.kinds.browse.latency_p50 < plain.policy.kinds.browse.latency_p50 / 4)
  end)

  it("takes a slow database that had no more load for an incident, and not for its limit", function()
    local folder = record {
      second = function(t)
        local slowness = t >= 10 and t < 20 and 3 or 1
        return {
          kinds = {
            browse = { arrivals = 100, hold = 0.01 * slowness },
            order = { arrivals = 20, hold = 0.05 * slowness },
          },
        }
      end,
    }
    local result = rehearse(folder, nil, "--scale=2")
    assert.equal(0, result.policy.refused)
    assert.near(0.15, result.policy.kinds.order.latency_p99, 0.03)
  end)

  it("replays a stall, for the kind that it held up", function()
    local folder = record {
      second = function(t)
        local stuck =
          { arrivals = 20, released = 0, timeouts = t > 10 and 20 or 0, busy = 20, busy_seconds = 20 }
        local freed =
          { arrivals = 20, released = 40, hold = 3, least_hold = 0.05, busy_seconds = 2, busy = 1 }
        local order = t >= 10 and t < 16 and stuck or t == 16 and freed or { arrivals = 20, hold = 0.05 }
        return { kinds = { browse = BROWSE, order = order } }
      end,
    }
    local result = rehearse(folder)
    assert.equal(0, result.policy.kinds.browse.refused)
    assert.near(80, result.policy.kinds.order.refused, 25)
    assert.near(0.05, result.policy.kinds.order.latency_p50, 0.005)
  end)

  it("takes neither a leaked lease nor a long report for a stall", function()
    local folder = record {
      second = function(t)
        local report = { arrivals = t % 2, released = t % 2, hold = 4, busy = 2, busy_seconds = 2 }
        return {
          kinds = {
            report = report,
            order = { arrivals = t % 3 == 0 and 1 or 0, hold = 0.05, busy = 1, busy_seconds = 1 },
          },
        }
      end,
    }
    local kinds = rehearse(folder).policy.kinds
    assert.same({ 0, 0 }, { kinds.order.lock_seconds, kinds.report.lock_seconds })
  end)

  it("keeps a view's own timeout", function()
    local second = always { batch = { arrivals = 10, hold = 0.2 } }
    local patient = record { second = second, kinds = { batch = { acquire_timeout = false } } }
    assert.equal(1, served(rehearse(patient, "max = 1, min = 1"), "batch"))
    assert.near(0.5, served(rehearse(record { second = second }, "max = 1, min = 1"), "batch"), 0.03)
  end)

  it("adds up the rarest of very many kinds, and loses no request", function()
    local kinds = { browse = BROWSE }
    for i = 1, 100 do
      kinds["rare " .. i] = { arrivals = 1, hold = 0.01 }
    end
    local result = rehearse(record { second = always(kinds), seconds = 5 })
    assert.same({ 1000, 41 * 5 }, { result.policy.served, result.policy.kinds["(other)"].served })
  end)

  it("adds up kinds whose names no pool could have", function()
    local kinds = { browse = BROWSE, [""] = BROWSE, [("x"):rep(64)] = BROWSE }
    assert.equal(
      1000,
      rehearse(record { second = always(kinds), seconds = 5 }).policy.kinds["(other)"].served
    )
  end)

  it("takes a fleet of 300 processes", function()
    local folder = process.directory "recording"
    for _ = 1, 300 do
      record { folder = folder, second = always { browse = { arrivals = 2, hold = 0.01 } }, seconds = 3 }
    end
    local result = rehearse(folder)
    assert.same({ 300, 1800 }, { result.processes, result.policy.served })
  end)

  it("says when a rule for addresses cannot be applied to a kind's callers", function()
    local function said(rule)
      return rehearse(record {
        second = always { ["select ?"] = BROWSE },
        kinds = { ["select ?"] = { client = false, named = true } },
        clients = { [rule] = { max = "1" } },
        seconds = 3,
      }).said
    end
    assert.matches(
      "rules for addresses do not hold back the callers of 'select ?'",
      said "(address 1)",
      1,
      true
    )
    assert.equal("", said "reports")
  end)

  it("says what it does not replay", function()
    local result = rehearse(record {
      second = function(t)
        local stuck = { arrivals = 1, released = 0 }
        local kinds =
          { browse = { arrivals = 100, hold = 0.01, errors = 10 }, stuck = t == 0 and stuck or nil }
        return (t < 20 or t > 24) and { kinds = kinds, down = t == 3, paused = t == 5 or t == 6 } or nil
      end,
    })
    assert.matches("Nothing was recorded for 5 s", result.said)
    assert.matches("could not be reached for 1 s", result.said)
    assert.matches("A pause or an override was in force for 2 s", result.said)
    assert.matches("250 statements failed", result.said)
    assert.matches("No call of 'stuck' ended", result.said)
  end)

  it("takes the settings that most requests met, and says so", function()
    local events =
      { { type = "settings", at = 10, options = { min = "1", max = "1", acquire_timeout = "0.1" } } }
    local result = rehearse(record { second = always { browse = BROWSE }, events = events })
    assert.equal(1, result.policy.peak_connections)
    assert.matches("the one that 66.7% of the requests met", result.said, 1, true)
  end)

  it("refuses a recording with no requests, or of more than two days", function()
    assert.matches("the recording has no requests", run(record { second = always {} }).errors)
    local folder = record { second = always { browse = BROWSE } }
    record { folder = folder, second = always { browse = BROWSE }, start = START + 3 * 86400 }
    local ran = run(folder)
    assert.equal(2, ran.status)
    assert.matches("longer than 48 hours; choose a part of it with --from and --to", ran.errors, 1, true)
    assert.equal(3000, rehearse(folder, nil, "--from=2026-11-13").policy.served)
  end)
end)
