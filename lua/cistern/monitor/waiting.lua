-- Why a pool's callers wait or are refused: a lock, a key, a rule, a reserve, a client, a kind of work, the database
-- or the pool's size. What needs the token has been taken out of the pool before.
local figures = require "cistern.output.figures"
local symptoms = require "cistern.monitor.symptoms"
local terminal = require "cistern.output.terminal"
local totals = require "cistern.monitor.totals"
local work = require "cistern.monitor.work"

local waiting = { LONG_HOLD = 1 }

local LONG_HOLD = waiting.LONG_HOLD
local NOTICEABLE_WAIT = 0.1
local SLOWDOWN = 3
local WIDEST_NAME = 72
local ENOUGH_CALLS = 20 -- to know what is usual for a client

---@param count integer
---@return string
function waiting.connections(count)
  return ("%d connection%s"):format(count, count == 1 and "" or "s")
end

local connections = waiting.connections

local function long_holds(pool)
  local stuck, unused = 0, 0
  for _, connection in ipairs(pool.connections) do
    if connection.held_for >= LONG_HOLD then
      stuck = stuck + (connection.running and 1 or 0)
      unused = unused + (connection.idle_for >= LONG_HOLD and 1 or 0)
    end
  end
  return stuck, unused
end

local function named(what, name)
  if name == nil then
    return ("a %s (its name needs the token)"):format(what)
  end
  return ("the %s '%s'"):format(what, (terminal.cut(terminal.printable(name), WIDEST_NAME)))
end

-- The worst of those that this application waits for. The server's other waits are not this pool's trouble.
local function own_blocker(pool)
  local worst
  for _, blocker in ipairs(pool.locks and pool.locks.blockers or {}) do
    worst = blocker.blocked_ours > (worst and worst.blocked_ours or 0) and blocker or worst
  end
  return worst
end

-- Otherwise the lock goes from one quick transaction to the next, and its present holder is not to blame. The
-- age of that one's transaction tells nothing, since it may have spent it in the same queue.
local function holds_on(blocker)
  local is_handed_on = blocker.lock == "tuple" or blocker.lock == "advisory"
  return math.min(blocker.blocking_for, is_handed_on and (blocker.idle_for or 0) or math.huge) >= LONG_HOLD
end

local function blame(blocker)
  return blocker.ours and blocker.idle_for and "client" or "database"
end

local function describe_blocker(blocker)
  local facts = {}
  facts[#facts + 1] = blocker.ours and "this application's" or blocker.application
  facts[#facts + 1] = blocker.state
  facts[#facts + 1] = blocker.age and ("begun %.0f s ago"):format(blocker.age)
  local who = blocker.pid and ("backend %d"):format(blocker.pid) or "a prepared transaction"
  local details = blocker.pid and facts[1] and (" (%s)"):format(table.concat(facts, ", ")) or ""
  local behind = blocker.blocked == 1 and "1 session waits" or ("%d sessions wait"):format(blocker.blocked)
  return ("%s%s holds %s, and %s behind it"):format(who, details, work.describe_lock(blocker), behind)
end

local function refusal_rate(pool)
  return pool.recent.timeout_rate + pool.recent.rejection_rate
end

-- Whether these are most of the callers that wait, or while none does, of those that are refused.
local function suffer_most(pool, waiters, refused)
  if pool.waiting > 0 then
    return waiters >= pool.waiting / 2
  end
  return refused > 0 and refused >= refusal_rate(pool) / 2
end

local function describe_share(pool, waiters)
  local format = "%d of the %d waiters"
  return pool.waiting > 0 and format:format(math.min(waiters, pool.waiting), pool.waiting)
    or "most of the refusals"
end

-- The callers of a key that is not full wait for a connection like any others.
local function describe_keys(pool)
  local waiters, refused, busy, count, hottest = 0, 0, 0, 0, nil
  for _, key in ipairs(pool.keys) do
    if key.is_full and key.waiting + key.refusal_rate > 0 then
      waiters, refused, busy, count =
        waiters + key.waiting, refused + key.refusal_rate, busy + key.busy, count + 1
      hottest = hottest or key
    end
  end
  if hottest and suffer_most(pool, waiters, refused) then
    local who = named("key", hottest.key) .. (count > 1 and (" and %d more are"):format(count - 1) or " is")
    return ("%s held to %s by max_per_key, with %s"):format(
      who,
      connections(busy),
      describe_share(pool, waiters)
    )
  end
end

-- A kind that is alone is the whole pool, and one that holds few connections suffers from another.
local function describe_kind(pool)
  local most, active = nil, 0
  for _, kind in ipairs(pool.kinds) do
    active = active + (kind.busy + kind.waiting + kind.throughput + kind.refusal_rate > 0 and 1 or 0)
    most = kind.busy > (most and most.busy or 0) and kind or most
  end
  if
    active > 1
    and most
    and most.name ~= totals.OTHERS
    and most.busy > pool.busy / 2
    and suffer_most(pool, most.waiting, most.refusal_rate)
  then
    local format = "%s holds %d of the %d busy connections, with %s"
    return format:format(named("kind", most.name), most.busy, pool.busy, describe_share(pool, most.waiting))
  end
end

-- The rule may be for a client or for a kind, and the pool counts its callers under both.
local function describe_rule(pool)
  local most
  for _, kind in ipairs(pool.kinds) do
    most = kind.waiting > (most and most.waiting or 0) and kind or most
  end
  if not most or most.waiting < pool.waiting_for.rule / 2 then
    return "a client rule's max holds back " .. describe_share(pool, pool.waiting_for.rule)
  end
  local who = named(most.is_client and "client" or "kind", most.name)
  local format = "%s is held to %s by a client rule, with %s"
  return format:format(who, connections(most.busy), describe_share(pool, most.waiting))
end

-- The client that holds most, and whether it is to blame. It is not if it merely does most of the work, or if its
-- calls have always been quick and nobody else is waiting: then the database has slowed.
local function dominant_client(pool, long)
  local client = pool.clients[1]
  local is_named = client and client.name ~= "" and client.name ~= totals.OTHERS
  local share = is_named and pool.busy > 0 and client.busy / pool.busy or 0
  if share < 0.5 then
    return nil, false
  end
  local ended = client.acquired - client.busy
  local was_quick = ended >= ENOUGH_CALLS and client.hold_seconds / ended < LONG_HOLD / SLOWDOWN
  local is_rare = share >= 2 * client.acquired / math.max(pool.acquired, 1)
  local shuts_out = client.waiting < pool.waiting / 2
  local format = "%s holds %d of the %d busy connections"
  return format:format(named("client", client.name), client.busy, pool.busy),
    is_rare or share > 0.5 and (shuts_out or long >= pool.busy / 2 and not was_quick)
end

-- Also whether the database has slowed. It has not if most of what runs was never much quicker.
local function describe_slowdown(pool)
  local now, usual = pool.recent.query_p50, totals.quantile(pool.query.buckets, 0.5)
  if now <= 0.005 or now <= SLOWDOWN * usual then
    return nil, false
  end
  local running, ever_slow = 0, 0
  for _, connection in ipairs(pool.connections) do
    running = running + (connection.running and 1 or 0)
    ever_slow = ever_slow + ((connection.statement_mean or 0) * SLOWDOWN >= now and 1 or 0)
  end
  if ever_slow > running / 2 then
    return ("the statements that run are slow by nature, at %.0f ms"):format(now * 1000), false
  end
  return ("statements take %.0f ms, against the usual %.1f ms"):format(now * 1000, usual * 1000), true
end

-- Each of these gives a cause, the words for it, and perhaps more words; or nothing.

local function explain_holders(pool)
  local stuck, unused = long_holds(pool)
  local client, is_culprit = dominant_client(pool, stuck + unused)
  local half, kind = math.max(pool.busy / 2, 1), describe_kind(pool)
  local slowness, has_slowed = describe_slowdown(pool)
  local disuse = unused >= half
    and ("%s held and not used"):format(connections(unused) .. (unused == 1 and " is" or " are"))
  if is_culprit then
    return "client", client, disuse or nil
  elseif disuse then
    return "client", disuse, kind or client
  elseif stuck >= half then
    local format = "%s %s been busy in the database for over a second"
    return "database", format:format(connections(stuck), stuck == 1 and "has" or "have"), kind or client
  elseif has_slowed then
    return "database", slowness, kind
  elseif slowness and (kind or client) then
    return kind and "kind" or "client", kind or client, slowness
  end
  return kind and "kind", kind
end

local function explain_size(pool, bound)
  local whose = pool.override_left > 0 and bound == "max" and "the max of an override" or "its " .. bound
  if pool.busy < pool.max and pool.processes > 1 then
    return "pool",
      ("a worker is at %s, though the server uses only %d of %s"):format(
        whose,
        pool.busy,
        connections(pool.max)
      )
  end
  return "pool", ("the pool is at %s, %s"):format(whose, connections(pool.max))
end

-- These stop callers short of the pool's own `max`, whoever holds the rest.
local OBSTACLES = {}

function OBSTACLES.rule(pool)
  return "rule", describe_rule(pool)
end

function OBSTACLES.key(pool)
  return "key", "max_per_key holds back " .. describe_share(pool, pool.waiting_for.key)
end

function OBSTACLES.reserve(pool)
  local format = "%s %s reserved for clients that are not using %s"
  local is_one = pool.reserved == 1
  return "reserve",
    format:format(connections(pool.reserved), is_one and "is" or "are", is_one and "it" or "them")
end

function OBSTACLES.room(pool)
  local format = "%d idle %s left for quicker work"
  return "kind", format:format(pool.idle, pool.idle == 1 and "connection is" or "connections are")
end

function OBSTACLES.budget(pool)
  local format = "the pool is at its share of the budget, %s of the %d that it may ask for"
  return "pool",
    format:format(connections(pool.max), pool.asked_max),
    pool.max == 0 and pool.last_error or nil
end

function OBSTACLES.bursts()
  return "pool", "they come in bursts, faster than connections come free"
end

function OBSTACLES.connect(pool)
  if pool.last_error then
    return "database", "connects fail: " .. pool.last_error
  end
  return "pool", "they wait while the pool opens more connections"
end

local function finding(level, cause, symptom, words, ...)
  local message = ("%s: %s."):format(symptom, words)
  for index = 1, select("#", ...) do
    local more = select(index, ...)
    message = more and ("%s %s."):format(message, (more:gsub("^%l", string.upper))) or message
  end
  return { level = level, cause = cause, message = message }
end

local function explain(pool, level, symptom, obstacle)
  local blocker, keys = own_blocker(pool), describe_keys(pool)
  local cause, words, more
  if keys then
    cause, words = "key", keys
  elseif OBSTACLES[obstacle] then
    cause, words, more = OBSTACLES[obstacle](pool)
  end
  if blocker and holds_on(blocker) and (keys or blocker.blocked_ours >= pool.busy / 4) then
    return finding(
      level,
      blame(blocker),
      symptom,
      describe_blocker(blocker),
      not keys and describe_kind(pool),
      words
    )
  end
  local format = "on the server, %d of this application's sessions wait for %s"
  local locks = blocker
    and blocker.blocked_ours > 1
    and format:format(blocker.blocked_ours, work.describe_lock(blocker))
  local holders_cause, holders, about_holders = explain_holders(pool)
  if holders and (not cause or obstacle == "room" and not keys) then
    return finding(level, holders_cause, symptom, holders, about_holders, words, locks)
  elseif not cause then
    cause, words = explain_size(pool, obstacle == "limit" and "limit" or "max")
  end
  local are_named = cause == "key" or cause == "rule"
  return finding(level, cause, symptom, words, more, not are_named and holders, locks)
end

local function explain_past(pool, were_refused)
  local what = were_refused and "were refused" or "waited up to " .. figures.duration(pool.recent.wait_p99)
  local message = ("Callers %s a moment ago, and the queue has cleared."):format(what)
  return { level = "warning", cause = "recovered", message = message }
end

-- A rule that turns callers away at once has nothing to do with a queue.
local function is_turning_away(pool)
  return pool.refused_client and pool.waiting_for.rule == 0 and symptoms.worst(pool.refused_for) == "rule"
end

---Nothing unless most refusals are those of a rule that lets nobody wait.
---@param pool table
---@return cistern.Finding?
function waiting.turned_away(pool)
  if is_turning_away(pool) then
    local who = named("client", pool.refused_client ~= "" and pool.refused_client or "(unnamed)")
    return finding("critical", "rule", "Callers are being refused", "a client rule refuses " .. who)
  end
end

---Nothing if the other callers get their connections, and no statement has been behind a lock for long.
---@param pool table a pool of the status, with its busiest client first
---@return cistern.Finding?
function waiting.diagnose(pool)
  local blocker, is_refusing = own_blocker(pool), refusal_rate(pool) > 0 and not is_turning_away(pool)
  local obstacle = symptoms.worst(is_refusing and pool.refused_for or pool.waiting_for) or "cleared"
  local has_cleared = obstacle == "cleared" and not describe_keys(pool)
  local has_waited = math.max(pool.oldest_wait, pool.recent.wait_p99) >= NOTICEABLE_WAIT
  if is_refusing and not has_cleared then
    return explain(pool, "critical", "Callers are being refused", obstacle)
  elseif has_waited and not has_cleared then
    return explain(pool, "warning", "Callers are waiting", obstacle)
  elseif blocker and holds_on(blocker) and long_holds(pool) > 0 then
    return finding("warning", blame(blocker), "Statements wait for a lock", describe_blocker(blocker))
  elseif is_refusing or has_waited then
    return explain_past(pool, is_refusing)
  end
end

---Nothing unless long holds fill the pool, so that the next caller will wait.
---@param pool table
---@return cistern.Finding?
function waiting.foresee(pool)
  local stuck, unused = long_holds(pool)
  if pool.max > 0 and stuck + unused >= pool.max then
    local cause, words, more = explain_holders(pool)
    return finding("warning", cause, "No connection is free", words, more)
  end
end

return waiting
