local recording = require "cistern.recording"
local recordings = require "spec.support.recordings"
local review = require "cistern.review"
local tables = require "cistern.base.tables"

local START = recordings.START
local BROWSE, ORDER = { arrivals = 100, hold = 0.002 }, { arrivals = 20, hold = 0.025 }
local CALM = { kinds = { browse = BROWSE, order = ORDER } }

local function during(fields, browse, order)
  return tables.merge(fields, { kinds = { browse = browse or BROWSE, order = order or ORDER } })
end

-- A minute, with trouble from 20 s to 30 s. `after` is the second in which it clears.
local function night(trouble, plan, after)
  return recordings.write(tables.merge({
    seconds = 60,
    second = function(t)
      return t >= 20 and t < 30 and trouble or t == 30 and after or CALM
    end,
  }, plan or {}))
end

local function episodes_of(folder)
  return review.run(recording.open { folder }).episodes
end

local function expect(causes, folder)
  local episodes = episodes_of(folder)
  assert.equal(1, #episodes)
  local found = tables.map(episodes[1].causes, function(cause)
    return cause.cause
  end)
  assert.equal(causes, table.concat(found, " "))
  return episodes[1].causes[1], episodes[1]
end

local function says(text, ...)
  for _, part in ipairs { ... } do
    assert.matches(part, text, 1, true)
  end
end

local REFUSED = { arrivals = 100, rejected = 100 }
local STUCK = { arrivals = 20, released = 0, busy_seconds = 5, busy = 5, waiting = 40, timeouts = 15 }
local FREED =
  { arrivals = 20, released = 65, hold = 0.8, busy_seconds = 2, busy = 1, wait = 2, longest_wait = 4 }
local RUSH = during({}, { arrivals = 2000, hold = 0.002, wait = 0.2 }, {
  arrivals = 400,
  rejected = 160,
  hold = 0.025,
  wait = 2,
  waiting = 500,
})
local JAMMED = { arrivals = 80, rejected = 40, hold = 0.2, least_hold = 0.03, wait = 3, waiting = 120 }

describe("a review's cause", function()
  it("is the database, when it is down", function()
    local down = during(
      { down = true, open = 0, connect_errors = 2 },
      REFUSED,
      { arrivals = 20, rejected = 20 }
    )
    local cause, episode =
      expect("down", night(down, { events = { { at = 20, type = "down", cause = "refused" } } }))
    says(cause.evidence, "(refused)")
    assert.same({ START + 20, START + 30, 1200 }, { episode.from, episode.to, episode.total.refused })
  end)

  it("is a pause, also during an outage, and the queue that it leaves is not called traffic", function()
    local paused = during({ paused = true, down = true }, { arrivals = 100, timeouts = 100, waiting = 500 })
    local drained = during({ open = 10 }, { arrivals = 100, released = 4600, hold = 0.002, wait = 2.5 })
    says(expect("pause", night(paused, {}, drained)).evidence, "could not be reached during the pause")
  end)

  it("is a stall of some kinds, while others go on", function()
    local cause, episode = expect("stall", night(during({}, nil, STUCK), {}, during({}, nil, FREED)))
    assert.equal("'order' stalled", cause.title)
    says(cause.evidence, "5 of the 10 connections for at least 10 s", "'browse' went on", "in statements")
    assert.same({ "order" }, { episode.kinds[1].name, episode.kinds[2] })
  end)

  it("is a stall of all work", function()
    assert.equal(
      "All work stalled",
      expect("stall", night(during({}, STUCK, STUCK), {}, during({}, FREED, FREED))).title
    )
  end)

  it("is not put on the database if no call came either", function()
    local stuck = { released = 0, busy_seconds = 2, busy = 2 }
    local cause = expect("stall", night({ kinds = { order = stuck } }, {}, during({}, nil, FREED)))
    says(cause.doubt, "the application itself was blocked")
    assert.not_matches("in statements", cause.evidence)
  end)

  it("is no death, nor an unclosed pool, if the process goes on after the period", function()
    local folder = night(CALM, { process = "00000000000000aa", seconds = 10, killed = true })
    night(CALM, { folder = folder, process = "00000000000000aa", part = 2, start = START + 50 })
    night(CALM, { folder = folder })
    local result = review.run(recording.open({ folder }, { to = START + 40 }))
    assert.same({ 0, 0, 0 }, { result.processes.died, result.processes.unclosed, result.episode_count })
  end)

  it("is a stall even if nobody queued, or if each statement timed out", function()
    expect("stall", night(during({}, nil, { released = 0, busy_seconds = 3, busy = 3 })))
    local cause =
      expect("stall", night(during({}, nil, { arrivals = 5, hold = 1, errors = 5, query_timeouts = 5 })))
    says(cause.evidence, "until their query_timeout")
    says(cause.doubt, "A lock")
  end)

  it("is not put on the database while the stuck connections have not come back", function()
    says(expect("stall", night(during({}, nil, STUCK))).doubt, "whether statements hung or leases lay unused")
  end)

  it("is idle leases, if they come back with no statement having run", function()
    local freed = during({}, nil, tables.merge(FREED, { outside = 0.97 }))
    says(expect("idle", night(during({}, nil, STUCK), {}, freed)).title, "'order' held connections without")
    says(expect("idle", night(during({}, nil, tables.merge(JAMMED, { outside = 0.9 })))).evidence, "90%")
  end)

  it("is a leak, from before it was reported", function()
    local folder = recordings.write {
      seconds = 60,
      second = function(t)
        return t < 20 and CALM or during({ leaked = t >= 50 and 5 or 0 }, nil, STUCK)
      end,
    }
    local cause, episode = expect("leak", folder)
    says(cause.evidence, "5 of the 10", "'order'")
    assert.is_true(episode.ongoing)
  end)

  it("is a slower database, if every kind slowed", function()
    local slow = during(
      {},
      { arrivals = 100, hold = 0.05, wait = 0.3 },
      tables.merge(JAMMED, { hold = 0.12 })
    )
    says(expect("slow", night(slow)).evidence, "slowed together")
  end)

  it("is like hot rows, if one kind slowed as it got busy, and says that no key proves it", function()
    local cause = expect("slow_kind", night(during({}, nil, JAMMED)))
    says(cause.title, "'order'", "hot rows")
    says(cause.doubt, "no key")
  end)

  it("is left open between hot rows and the database, if there is one kind only", function()
    local folder = recordings.write {
      seconds = 40,
      second = function(t)
        return { kinds = { order = t < 20 and ORDER or tables.merge(JAMMED, { hold = 0.25 }) } }
      end,
    }
    says(expect("slow_kind", folder).doubt, "cannot tell hot rows from a slower database")
  end)

  it("is hot keys, with max_per_key or without", function()
    local keyed = tables.merge(JAMMED, { keyed = 1, hot = 1, hot_keys = 2 })
    local bound = during({}, nil, tables.merge(keyed, { hold = 0.1 }))
    says(expect("hot_keys", night(bound)).evidence, "about 2 keys", "max_per_key")
    expect("hot_keys", night(during({}, nil, keyed), { options = { max = "10", max_per_key = "false" } }))
  end)

  it("is not keys that are merely frequent in a full pool", function()
    local rush =
      during({}, RUSH.kinds.browse, tables.merge(RUSH.kinds.order, { keyed = 1, hot = 0.5, hot_keys = 3 }))
    expect("traffic", night(rush))
  end)

  it("is one kind, if it holds the connections with few of the calls", function()
    local kinds =
      { browse = { arrivals = 100, hold = 0.002, wait = 0.3 }, report = { arrivals = 5, hold = 1.9 } }
    local cause = expect("kind", night { kinds = kinds })
    says(cause.title, "'report'")
    says(cause.doubt, "cannot tell")
  end)

  it("is traffic, if all grew and nothing slowed", function()
    says(
      expect("traffic", night(RUSH)).evidence,
      "2,400 calls came a second, against 120",
      "the configured max"
    )
  end)

  it("is the budget, the policy or an override, if that made the pool smaller", function()
    local options = { max = "20", ["budget.total"] = "40" }
    says(
      expect("budget", night(tables.merge(RUSH, { fleet_share = 10 }), { options = options })).evidence,
      "40",
      "20"
    )
    local decision = { at = 19, type = "decision", options = { max = "10" } }
    expect("policy_cut", night(RUSH, { options = { max = "20" }, events = { decision } }))
    local override = { at = 19, type = "action", action = "override", options = { max = "10" } }
    local plan = { options = { max = "20" }, events = { decision, override } }
    expect("override_cut", night(tables.merge(RUSH, { overridden = true }), plan))
  end)

  it("is a max that was lowered by configure, or in a reload on the same host", function()
    local resize = { at = 19, type = "resize", source = "configure", from_max = 20, max = 10 }
    says(
      expect("configure_cut", night(RUSH, { events = { resize } })).evidence,
      "10 connections in place of 20"
    )
    local function after(old)
      local function calm()
        return CALM
      end
      local folder = recordings.write(tables.merge({ seconds = 60, second = calm }, old))
      return night(RUSH, { folder = folder })
    end
    expect("configure_cut", after { start = START - 58, options = { max = "20" } })
    expect("configure_cut", after { start = START - 63, options = { max = "20" } })
    expect("traffic", after { start = START - 58, options = { max = "10" } })
    expect("traffic", after { start = START - 58, options = { max = "20" }, host = "other" })
    expect("traffic", after { start = START - 900, options = { max = "20" } })
  end)

  it("is not a budget that cut nothing, a policy that raised the max, or a cut during a stall", function()
    expect(
      "traffic",
      night(tables.merge(RUSH, { fleet_share = 11 }), { options = { max = "10", ["budget.total"] = "40" } })
    )
    local events = { { at = 19, type = "decision", options = { max = "10" } } }
    says(
      expect("traffic", night(RUSH, { options = { max = "4" }, events = events })).evidence,
      "the policy set"
    )
    expect("stall", night(during({}, STUCK, STUCK), { options = { max = "20" }, events = events }))
  end)

  it("is a rule's cap or deny, and says whose", function()
    local capped = during({}, nil, { arrivals = 80, rejected = 40, hold = 0.025, wait = 3, waiting = 120 })
    says(
      expect("cap", night(capped, { clients = { order = { max = "1" } } })).title,
      "A client rule capped 'order'"
    )
    expect("cap", night(capped, { clients = { ["*"] = { max = "1" } } }))
    local events = { { at = 19, type = "decision", clients = { order = { max = "1" } } } }
    says(expect("cap", night(capped, { events = events })).title, "The policy's rule")
    expect("deny", night(during({}, REFUSED), { clients = { browse = { deny = "true" } } }))
  end)

  it("is a rule for a range, whose callers are among others of a statement's kind", function()
    local function under(rule)
      return { clients = { ["(address 1)"] = rule }, kinds = { browse = { client = false, named = true } } }
    end
    says(expect("deny", night(during({}, REFUSED), under { deny = "true" })).doubt, "inferred")
    local mixed = { arrivals = 200, rejected = 40, hold = 0.002, busy = 3, wait = 1, waiting = 120 }
    local cause = expect("cap", night(during({ waiting_at_cap = 120 }, mixed), under { max = "1" }))
    assert.equal("(address 1)", cause.subject)
  end)

  it("is still a key while its queue drains, after its calls have stopped coming", function()
    local draining = { arrivals = 10, released = 50, hold = 0.04, keyed = 1, wait = 3, waiting = 200 }
    says(expect("hot_keys", night(during({ waiting_for_key = 200 }, nil, draining))).evidence, "max_per_key")
  end)

  it("is not a cap that was not reached, or that only logs", function()
    expect(
      "traffic",
      night(RUSH, { clients = { order = { max = "9" }, browse = { max = "4", on_violation = "log" } } })
    )
  end)

  it("is a reserve that nobody used", function()
    local short = during(
      { open = 10 },
      nil,
      { arrivals = 200, rejected = 50, hold = 0.025, wait = 1, waiting = 100 }
    )
    says(expect("reserve", night(short, { clients = { admin = { reserve = "6" } } })).evidence, "'admin'")
  end)

  it("is connects that are slow or fail", function()
    local waiting = { arrivals = 100, hold = 0.002, wait = 0.5, longest_wait = 0.9 }
    says(
      expect("connects", night(during({ opened = 2, connect_time = 0.9 }, waiting))).evidence,
      "a connect took"
    )
    expect("connect_errors", night(during({ connect_errors = 3 }, waiting)))
  end)

  it("is statements that fail", function()
    local cause, episode = expect("errors", night(during({}, nil, tables.merge(ORDER, { errors = 10 }))))
    says(cause.evidence, "50% of the calls of 'order'")
    assert.equal(100, episode.total.failed)
  end)

  it("is a frozen process, or a dead one", function()
    local folder = night(CALM)
    recordings.write {
      folder = folder,
      seconds = 60,
      second = function(t)
        return t == 20 and during { late = 9 } or (t < 20 or t >= 30) and CALM or nil
      end,
    }
    assert.equal(1, #select(2, expect("frozen", folder)).only)
    local _, death = expect("dead", night(CALM, { folder = night(CALM), seconds = 20, killed = true }))
    assert.equal(START + 20, death.from)
  end)

  it("names the one process that suffered, which the sums of all would hide", function()
    local folder = night(RUSH, { process = "0000000000000abc" })
    for _ = 1, 7 do
      night(CALM, { folder = folder })
    end
    local cause, episode = expect("traffic", folder)
    says(cause.title, "Uneven")
    assert.same({ "pid 3748 on host 0badcafe" }, episode.only)
  end)

  it("is not the whole database, if the other processes stayed quick", function()
    local slow = during(
      {},
      { arrivals = 100, hold = 0.05, wait = 0.3 },
      tables.merge(JAMMED, { hold = 0.12 })
    )
    local cause = expect("slow", night(slow, { folder = night(CALM) }))
    assert.equal("Every kind was slower", cause.title)
    says(cause.doubt, "host")
  end)

  it("is each of two that follow one another", function()
    local folder = recordings.write {
      seconds = 60,
      second = function(t)
        return t < 20 and CALM or t < 30 and during({ down = true }, REFUSED) or RUSH
      end,
    }
    expect("traffic down", folder)
  end)

  it("is told apart from a rule that turns callers away all night", function()
    local bots = { bots = { arrivals = 500, rejected = 500 } }
    local folder = recordings.write {
      seconds = 200,
      clients = { bots = { deny = "true" } },
      second = function(t)
        return { kinds = tables.merge(during({}, nil, t >= 150 and t < 160 and JAMMED or nil).kinds, bots) }
      end,
    }
    local result = review.run(recording.open { folder })
    local found = tables.map(result.episodes, function(episode)
      return { episode.causes[1].cause, #episode.causes, episode.to - episode.from, episode.total.refused }
    end)
    assert.same({ { "deny", 1, 200, 100000 }, { "slow_kind", 1, 10, 400 } }, found)
    assert.equal(200, result.episode_seconds)
  end)

  it("is one kind or the max, by how its calls compare with its quickest, if there was never calm", function()
    for cause, least_hold in pairs { kind = 0.03, traffic = 0.15 } do
      local order = tables.merge(JAMMED, { arrivals = 400, rejected = 355, least_hold = least_hold })
      local folder = recordings.write {
        seconds = 10,
        second = function()
          return during({}, nil, order)
        end,
      }
      says(expect(cause, folder).doubt, "calm")
    end
  end)

  it("is a stall of the kind that took the connections, and not of those that it starved", function()
    local full = during(
      {},
      { arrivals = 100, timeouts = 100 },
      tables.merge(STUCK, { busy = 10, busy_seconds = 10 })
    )
    local cause = expect("stall", night(full))
    assert.equal("'order' stalled", cause.title)
    says(cause.evidence, "left 'browse' with no connection")
  end)

  it(
    "is like hot rows with no calm to compare with, if a call is slower the more of its kind are out",
    function()
      local order =
        tables.merge(JAMMED, { variation = 0.5, company = 7, company_deviation = 2, correlation = 0.5 })
      local folder = recordings.write {
        seconds = 10,
        second = function()
          return during({}, nil, order)
        end,
      }
      assert.matches("already out added 2%d", expect("slow_kind", folder).evidence)
    end
  )

  it("does not take the last calls of a jam for what is usual", function()
    local folder = recordings.write {
      seconds = 11,
      second = function(t)
        return during({}, nil, t < 10 and JAMMED or { released = 8, hold = 0.25 })
      end,
    }
    expect("kind", folder)
  end)

  it("is a pause that began and ended within one second", function()
    local events =
      { { at = 20.1, type = "action", action = "pause" }, { at = 20.9, type = "action", action = "resume" } }
    local folder = recordings.write {
      seconds = 30,
      events = events,
      second = function(t)
        return t == 20 and during({}, { arrivals = 100, hold = 0.002, wait = 0.3, longest_wait = 0.8 })
          or CALM
      end,
    }
    expect("pause", folder)
  end)

  it("is unknown, if nothing accounts for it", function()
    expect("unknown", night(during({ open = 10 }, { arrivals = 100, timeouts = 30, hold = 0.002 })))
  end)

  it("learns what is usual from the calm that follows, if the recording begins with its trouble", function()
    local folder = recordings.write {
      seconds = 40,
      second = function(t)
        return t < 10 and during({}, nil, JAMMED) or CALM
      end,
    }
    expect("slow_kind", folder)
  end)
end)

describe("a review finds no episode in", function()
  it("a few errors, short waits, slow work, a long lease, or an outage with no callers", function()
    assert.same(
      {},
      episodes_of(night(during({}, tables.merge(BROWSE, { errors = 2, wait = 0.02, longest_wait = 0.2 }))))
    )
    assert.same({}, episodes_of(night { kinds = { browse = BROWSE, report = { arrivals = 3, hold = 2 } } }))
    assert.same(
      {},
      episodes_of(night { kinds = { browse = BROWSE, leader = { busy_seconds = 1, busy = 1 } } })
    )
    assert.same({}, episodes_of(night { down = true, open = 0, connect_errors = 1 }))
  end)

  it("a process that is still running, and a little behind with its writing", function()
    assert.same(
      {},
      episodes_of(night(CALM, { folder = night(CALM, { killed = true }), seconds = 56, killed = true }))
    )
  end)
end)
