local cjson = require "cjson"
local recording = require "cistern.recording"
local recordings = require "spec.support.recordings"
local report = require "cistern.review.report"
local review = require "cistern.review"
local summary = require "cistern.review.summary"
local tables = require "cistern.base.tables"
local text = require "cistern.review.text"
local zones = require "cistern.base.zone"

local SEED, ROUNDS = tonumber(os.getenv "SEED") or 1, tonumber(os.getenv "ROUNDS") or 60

local function one_of(...)
  return (select(math.random(select("#", ...)), ...))
end

local function rarely(value)
  return math.random(8) == 1 and value or nil
end

-- The figures need not agree with each other, as they may not in a second that was cut or spread.
local function any_kind()
  -- stylua: ignore
  return {
    arrivals = one_of(0, 1, 20, 500), released = one_of(0, 0, 1, 20, 500), hold = one_of(0, 0.002, 0.03, 0.4, 9),
    busy_seconds = one_of(nil, 0, 1, 5, 10), busy = one_of(0, 1, 5, 10), waiting = one_of(0, 0, 40), wait = one_of(0, 0, 2),
    timeouts = rarely(9), rejected = rarely(30), errors = rarely(20), query_timeouts = rarely(2), outside = rarely(1),
    keyed = rarely(1), hot = rarely(1), hot_keys = one_of(0, 2), variation = 1, company = 4,
    company_deviation = one_of(0, 2), correlation = 0.9,
  }
end

local function any_second(t)
  -- stylua: ignore
  return {
    max = one_of(0, 1, 10, 10, 10), open = one_of(0, 2, 10, 10), opened = rarely(1), connect_time = 2,
    connect_errors = rarely(1), paused = rarely(rarely(true)), down = rarely(rarely(true)), overridden = rarely(true),
    leaked = rarely(6), fleet_share = one_of(0, 2), late = t == 39 and rarely(5) or nil,
    kinds = { a = one_of(any_kind(), any_kind(), nil), b = one_of(any_kind(), nil) },
  }
end

local function any_event()
  local type =
    one_of("policy", "decision", "resize", "action", "down", "up", "policy_error", "leak", "skipped", "new")
  local action = one_of("override", "resume", "kill", "new")
  return {
    at = math.random(0, 39),
    type = type,
    action = action,
    options = rarely { max = "1" },
    source = "budget",
  }
end

local function any_process(folder)
  local calm, second = one_of(0, 10), nil
  return recordings.write {
    folder = folder,
    seconds = one_of(12, 40),
    killed = rarely(true),
    options = { max = "10", ["budget.total"] = rarely "20" },
    clients = rarely {
      [one_of("a", "*", "(address 1)", "c")] = one_of({ max = "1" }, { deny = "true" }, { reserve = "5" }),
    },
    events = { any_event(), any_event(), any_event() },
    second = function(t)
      second = t % 10 == 0 and any_second(t) or rarely(any_second(t)) or second
      return t >= calm and second
        or { kinds = { a = { arrivals = 50, hold = 0.01 }, b = { arrivals = 9, hold = 0.01 } } }
    end,
  }
end

describe("a review of a random night", function()
  it("has every refusal in an episode, and tells it in whole sentences", function()
    local causes = {}
    for round = 1, ROUNDS do
      math.randomseed(SEED * 100000 + round)
      local folder = any_process(one_of(nil, (any_process())))
      local result = review.run(recording.open { folder })
      local told = summary.new(result, assert(zones.find "UTC"))
      for _, output in ipairs { text.terminal(told), report.html { told } } do
        assert.is_nil(
          output:match "%f[%a]nan%f[%A]" or output:match "%f[%a]inf%f[%A]" or output:match "''",
          output
        )
      end
      local refused = 0
      for _, episode in ipairs(cjson.decode(text.json { told }).pools[1].episodes) do
        refused, causes[episode.causes[1].cause] = refused + episode.total.refused, true
      end
      assert.near(result.total.refused, refused, 0.01)
    end
    assert.is_true(#tables.keys(causes) >= 8)
  end)
end)
