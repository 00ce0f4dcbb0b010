-- Each cause in words: its name, the figures that show it, and what the recording cannot tell.

local figures = require "cistern.output.figures"
local words = require "cistern.review.words"

local duration, name, names, percent = figures.duration, words.name, words.names, words.percent
local number = words.number

local evidence = {}

---@class cistern.review.Words
---@field title string
---@field evidence string
---@field doubt? string

local SOURCES = {
  budget = "their share of the budget",
  limit = "the pool's limit",
  override = "the max that an override set",
  policy = "the max that the policy set",
  configuration = "the configured max",
}

local function sentences(...)
  local list = {}
  for i = 1, select("#", ...) do
    list[#list + 1] = select(i, ...) or nil
  end
  return table.concat(list, " ")
end

-- The names in a fact, the weightiest first, without those that weigh more in another.
local function listed(set, other)
  local list = {}
  for _, member in ipairs(set or {}) do
    list[#list + 1] = set[member] > (other and other[member] or 0) and member or nil
  end
  table.sort(list, function(a, b)
    return set[a] > set[b] or set[a] == set[b] and a < b
  end)
  return list
end

local function holding(subject, f)
  return ("%s held %s of the %s connections"):format(subject, number(f.held), number(f.max))
end

local function pace(f)
  return f.hold
    and ("A call kept its connection for %s%s."):format(
      duration(f.hold),
      f.usual and (", against %s in calm"):format(duration(f.usual)) or ""
    )
end

local function rate(f)
  local before = f.usual_rate and (", against %s in calm"):format(number(f.usual_rate)) or ""
  return ("%s calls came a second%s"):format(number(f.rate), before)
end

local function is_local(f, scope)
  return scope and f.well_elsewhere >= 0.5
end

local LOCAL_DOUBT =
  "In the other processes the same work kept its pace, which points at this host, its network or its rows."

local TELL = {}

function TELL.down(f, _, scope)
  return scope and "The database could not be reached" or "The database was down",
    ("Connects failed%s, and no connection worked."):format(f.failure and (" (%s)"):format(f.failure) or ""),
    scope and "The other processes were served, which points at the host or its network."
      or "A pool cannot tell a server that is down from one that it cannot reach or log in to."
end

function TELL.pause(f)
  return "The pool was paused",
    sentences(
      "It lent no connection, so callers queued until it resumed or their time ran out.",
      f.down > 0 and "The database could not be reached during the pause."
    )
end

function TELL.frozen(f)
  return "A process was frozen",
    ("Its recording thread could not run for about %s, while it had callers."):format(words.period(f.seconds)),
    "It may have been stopped or starved of CPU or memory, or its machine suspended."
end

function TELL.dead(f)
  return f.count == 1 and "A process died" or ("%d processes died"):format(f.count),
    ("%s stopped recording while it had callers, and never closed the pool. The calls in flight are in no figure."):format(
      f.count == 1 and "It" or "Each"
    ),
    "A kill, a crash and a freeze that never ended look alike. So do a full disk and a file that was copied early."
end

function TELL.stall(f, _, scope)
  local stuck, flowing = listed(f.kinds), listed(f.flowing, f.kinds)
  local starved = not flowing[1] and listed(f.starved, f.kinds) or {}
  local is_all, is_silent = not flowing[1] and #starved < #stuck, f.silent >= 0.9
  return is_silent and "All work stalled, and no call came"
    or is_all and "All work stalled"
    or ("%s stalled"):format(names(stuck, 2)),
    sentences(
      ("%s for at least %s with next to nothing finishing, where a call usually takes %s%s."):format(
        holding(names(stuck), f),
        words.period(f.seconds),
        duration(f.usual),
        stuck[2] and " or less" or ""
      ),
      flowing[1] and ("Meanwhile %s went on finishing."):format(names(flowing)),
      starved[1] and ("That left %s with no connection."):format(names(starved)),
      f.timeouts > 0 and "Statements ran until their query_timeout."
        or f.returned and not is_silent and "The time went in statements that had been sent."
    ),
    is_silent
        and "Either the application itself was blocked and read no replies, or all its callers were stuck in these calls."
      or not f.returned and f.timeouts == 0 and "The connections did not come back in time to show whether statements hung or leases lay unused."
      or is_local(f, scope) and LOCAL_DOUBT
      or flowing[1] and "A lock on what it uses does this. The recording does not hold the server's locks."
      or "A lock that all need, a frozen server and a silent network look alike from the pool."
end

function TELL.slow(f, subject, scope)
  local steady = listed(f.steady, f.kinds)
  return is_local(f, scope) and "Every kind was slower" or "The database was slower for everyone",
    sentences(
      ("%s slowed together."):format(names(listed(f.kinds, f.steady))),
      ("A call of %s took %s, against %s in calm."):format(name(subject), duration(f.hold), duration(f.usual)),
      steady[1] and ("Only %s did not."):format(names(steady)),
      f.rate >= 1.5 * f.usual_rate and ("Its traffic was higher too: %s."):format(rate(f))
    ),
    is_local(f, scope) and LOCAL_DOUBT
      or "The time is as the pool saw it, so a slow network, or a host too busy to read replies, looks the same."
end

function TELL.slow_kind(f, subject, scope)
  local steady, is_rush = listed(f.steady), f.rate >= 1.5 * (f.usual_rate or 0)
  local is_contended = (f.company or is_rush and steady[1]) and not is_local(f, scope)
  return (is_contended and "%s slowed under its own load, as on hot rows" or "%s became slow"):format(
    name(subject)
  ),
    sentences(
      holding("On average it", f) .. ".",
      pace(f),
      ("%s, and %s finished."):format(rate(f), number(f.finished)),
      f.company
        and ("Each of its calls that was already out added %s to the next."):format(duration(f.company)),
      steady[1] and ("The database stayed quick for %s."):format(names(steady))
    ),
    is_local(f, scope) and LOCAL_DOUBT
      or f.company and "It was hardly seen in calm, and a server that it had used up would slow it in the same way."
      or not steady[1] and "With no other kind to compare, the recording cannot tell hot rows from a slower database."
      or (f.keyed or 0) >= 0.5 and "Its keys were not hot, so the recording does not show what it waited for."
      or is_contended and "Its calls had no key, so the recording cannot show that they wanted the same rows."
      or "The recording cannot tell hot rows from a lock or a slower plan."
end

function TELL.hot_keys(f, subject)
  return ("%s queued for hot keys"):format(name(subject)),
    sentences(
      f.hot
        and ("%s of its calls were for about %s."):format(
          percent(f.hot),
          figures.counted(math.max(f.keys, 1), "key")
        ),
      f.per_key
          and ("A key may hold %s in a process (max_per_key), so the rest waited in the pool, which had room for other work."):format(
            figures.counted(f.per_key, "connection")
          )
        or holding("On average it", f) .. ".",
      pace(f)
    )
end

function TELL.idle(f, subject)
  local who = subject and name(subject) or names(listed(f.kinds), 2)
  return ("%s held connections without using them"):format(who),
    sentences(
      ("%s, and for %s of that time no statement ran."):format(
        holding("On average it", f),
        percent(f.outside)
      ),
      "The time went in the application.",
      pace(f)
    )
end

function TELL.leak(f)
  local kinds = listed(f.kinds)
  return "Leases were leaked",
    sentences(
      ("%s of the %s connections lay unused for longer than leak_after."):format(
        number(f.leaked),
        number(f.max)
      ),
      kinds[1] and ("They were held by %s."):format(names(kinds))
    )
end

function TELL.kind(f, subject)
  return ("%s held most of the connections"):format(name(subject)),
    sentences(
      ("%s, with %s of the calls."):format(holding("On average it", f), percent(f.calls)),
      pace(f) or "None of its calls finished meanwhile.",
      not f.usual and f.quickest and ("Its quickest call took %s."):format(duration(f.quickest)),
      f.usual_rate and ("Of this kind, %s."):format(rate(f))
    ),
    not f.usual
        and "It was hardly seen in calm, so the recording cannot tell whether it is slow by nature or waited, as for hot rows or a lock."
      or nil
end

function TELL.traffic(f, _, scope)
  local is_uneven = scope and scope.calls >= 1.5 * #scope.only / scope.of
  local source = SOURCES[f.source or "configuration"]
  return is_uneven and "Uneven traffic went beyond the max" or "Traffic went beyond the pool's max",
    sentences(
      f.rate and rate(f) .. ".",
      f.demand > 0.85 * f.max
          and ("They needed at least %s connections, and had %s, %s."):format(
            number(f.demand),
            number(f.max),
            source
          )
        or ("They came in bursts that filled the %s connections, %s."):format(number(f.max), source),
      f.usual
        and f.hold
        and ("Calls were not much slower than in calm: %s against %s for %s."):format(
          duration(f.hold),
          duration(f.usual),
          name(f.holder)
        ),
      not f.usual and f.hold and ("%s held most, for %s a call."):format(name(f.holder), duration(f.hold)),
      is_uneven and ("%s of all calls went there."):format(percent(scope.calls))
    ),
    not f.usual and "No calm time was recorded for this work, so it may also have been slower than usual."
      or nil
end

local function needed(f)
  return f.demand > 0
    and ("Callers needed at least %s%s."):format(
      number(math.max(f.demand, f.max)),
      f.demand > f.uncut and (", so %s would not have been enough either"):format(number(f.uncut)) or ""
    )
end

function TELL.budget(f)
  return "Traffic went beyond the budget's share",
    sentences(
      ("The budget of %s left a process %s, where its max was %s."):format(
        number(f.total),
        figures.counted(f.max, "connection"),
        number(f.uncut)
      ),
      needed(f)
    )
end

local function cut_by(who)
  return function(f)
    local format = "It held a process to %s in place of %s, and all were in use."
    return who .. " cut the pool",
      sentences(format:format(figures.counted(f.max, "connection"), number(f.uncut)), needed(f))
  end
end
TELL.policy_cut, TELL.override_cut = cut_by "The policy", cut_by "An override"
TELL.configure_cut = cut_by "A change of the settings"

local function rule_words(f, subject, verb)
  return ("%s %s %s"):format(
    f.owner and "The policy's rule" or "A client rule",
    verb,
    names(listed(f.kinds), 2)
  ),
    ("The rule %s"):format(name(subject)),
    f.guessed > 0.5 and "A recording holds no address, so the rule is inferred from the figures." or nil
end

function TELL.cap(f, subject)
  local title, rule, doubt = rule_words(f, subject, "capped")
  return title,
    sentences(
      ("%s allows %s in a process, and callers came up against that."):format(
        rule,
        figures.counted(f.cap, "connection")
      ),
      f.demand and f.demand > f.cap and ("They needed about %s."):format(number(f.demand)),
      pace(f)
    ),
    doubt
end

function TELL.deny(f, subject)
  local title, rule, doubt = rule_words(f, subject, "denied")
  return title, rule .. " has deny, so its callers were turned away at once.", doubt
end

function TELL.reserve(f)
  local format = "%s of a process's %s connections were kept idle for %s, and the rest were in use."
  return "An unused reserve left too few connections",
    format:format(number(f.unused), number(f.max), names(listed(f.owners)))
end

local function openness(f)
  return ("A process had %s of its %s connections open"):format(number(f.open), number(f.max))
end

function TELL.connects(f)
  return "Callers waited for connections to open",
    ("%s, and %s."):format(
      openness(f),
      f.connect and ("a connect took %s"):format(duration(f.connect)) or "no connect finished"
    )
end

function TELL.connect_errors(f)
  return "New connections failed",
    ("%s, and could not open more."):format(openness(f)),
    "The recording does not say why. A server at its max_connections does this."
end

function TELL.errors(f)
  return f.timeouts >= 0.5 and "Statements timed out" or "Statements failed",
    ("%s of the calls of %s got a connection and then %s."):format(
      percent(f.share),
      names(listed(f.kinds)),
      f.timeouts >= 0.5 and "passed their query_timeout" or "failed"
    ),
    f.timeouts < 0.5
        and "A recording holds no error messages: the application's or the server's log has them."
      or nil
end

function TELL.unknown()
  return "The recording does not show why",
    "The pool was not full, paused or down, and no rule, key or connect accounts for it.",
    "A caller's own short deadline, or a process too busy to take its connection, leaves no mark in a recording."
end

---@param case { cause: string, subject?: string, facts: table }
---@param scope? cistern.review.Scope if most processes did not suffer
---@return cistern.review.Words
function evidence.words(case, scope)
  local title, text, doubt = TELL[case.cause](case.facts, case.subject, scope)
  return { title = title, evidence = text, doubt = doubt }
end

return evidence
