-- A sentence or two on how a pool is doing, and whether the cause is the database, a client, a key, a kind
-- of work or the pool's size. What needs the token has been taken out of the pool before.
local terminal = require "cistern.output.terminal"
local totals = require "cistern.monitor.totals"
local work = require "cistern.monitor.work"

local NOTICEABLE_WAIT = 0.1
local LONG_HOLD = 1
local SLOWDOWN = 3
local WIDEST_NAME = 72

local function verdict(level, cause, format, ...)
  return { level = level, cause = cause, message = format:format(...) }
end

local function connections(count)
  return ("%d connection%s"):format(count, count == 1 and "" or "s")
end

-- The busiest client is no culprit if it also does most of the work.
local function dominant_client(pool)
  local client = pool.clients[1]
  local share = client and client.name ~= "" and pool.busy > 0 and client.busy / pool.busy or 0
  return share >= 0.5 and share >= 2 * client.acquired / math.max(pool.acquired, 1) and client
end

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
local function suffer_most(pool, waiting, refused)
  if pool.waiting > 0 then
    return waiting >= pool.waiting / 2
  end
  return refused > 0 and refused >= refusal_rate(pool) / 2
end

local function describe_share(pool, waiting)
  local format = "%d of the %d waiters"
  return pool.waiting > 0 and format:format(math.min(waiting, pool.waiting), pool.waiting)
    or "most of the refusals"
end

-- The callers of a key that is not full wait for a connection like any others.
local function describe_keys(pool)
  local waiting, refused, busy, count, hottest = 0, 0, 0, 0, nil
  for _, key in ipairs(pool.keys) do
    if key.is_full and key.waiting + key.refusal_rate > 0 then
      waiting, refused, busy, count =
        waiting + key.waiting, refused + key.refusal_rate, busy + key.busy, count + 1
      hottest = hottest or key
    end
  end
  if hottest and suffer_most(pool, waiting, refused) then
    local who = named("key", hottest.key) .. (count > 1 and (" and %d more are"):format(count - 1) or " is")
    return ("%s held to %s by max_per_key, with %s"):format(
      who,
      connections(busy),
      describe_share(pool, waiting)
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
    and most.busy > pool.busy / 2
    and suffer_most(pool, most.waiting, most.refusal_rate)
  then
    local format = "%s holds %d of the %d busy connections, with %s"
    return format:format(named("kind", most.name), most.busy, pool.busy, describe_share(pool, most.waiting))
  end
end

local function explain_holders(pool, level, symptom)
  local client, stuck, unused = dominant_client(pool), long_holds(pool)
  local now, usual = pool.recent.query_p50, totals.quantile(pool.query.buckets, 0.5)
  local half = math.max(pool.busy / 2, 1)
  if client then
    local format = "%s: the client '%s' holds %d of the %d busy connections."
    return verdict(level, "client", format, symptom, client.name, client.busy, pool.busy)
  elseif unused >= half then
    return verdict(level, "client", "%s: %d connections are held and not used.", symptom, unused)
  elseif stuck >= half then
    local format = "%s: %d connections have been busy in the database for over a second."
    return verdict(level, "database", format, symptom, stuck)
  elseif now > 0.005 and now > SLOWDOWN * usual then
    local format = "%s: statements take %.0f ms, against the usual %.1f ms."
    return verdict(level, "database", format, symptom, now * 1000, usual * 1000)
  elseif pool.last_error and pool.total - pool.connecting < pool.max then
    return verdict(level, "database", "%s: connects fail: %s", symptom, pool.last_error)
  end
end

local function explain_size(pool, level, symptom)
  if pool.total < pool.max and pool.connecting > 0 then
    return verdict(level, "pool", "%s while the pool opens more connections.", symptom)
  elseif pool.idle > pool.busy then
    return verdict(level, "client", "%s beside idle connections: see the clients and the workers.", symptom)
  end
  local bound = pool.max >= pool.limit and "limit"
    or pool.fleet and pool.max >= pool.fleet.share - pool.processes and "share of the budget"
    or "max"
  return verdict(level, "pool", "%s: the pool is at its %s, %d connections.", symptom, bound, pool.max)
end

local function add_sentence(found, words)
  found.message = words and ("%s %s."):format(found.message, (words:gsub("^%l", string.upper)))
    or found.message
  return found
end

local function explain_waiting(pool, level, symptom)
  local blocker, keys = own_blocker(pool), describe_keys(pool)
  local stuck = keys or describe_kind(pool)
  if blocker and holds_on(blocker) and (keys or blocker.blocked_ours >= pool.busy / 4) then
    return add_sentence(verdict(level, blame(blocker), "%s: %s.", symptom, describe_blocker(blocker)), stuck)
  end
  local found = not keys and explain_holders(pool, level, symptom) or nil
  if found then
    -- A client is a kind too, and has just been named.
    found = add_sentence(found, not dominant_client(pool) and stuck or nil)
  elseif stuck then
    found = verdict(level, keys and "key" or "kind", "%s: %s.", symptom, stuck)
  else
    found = explain_size(pool, level, symptom)
  end
  local format = "on the server, %d of this application's sessions wait for %s"
  return add_sentence(
    found,
    blocker and blocker.blocked_ours > 1 and format:format(blocker.blocked_ours, work.describe_lock(blocker))
      or nil
  )
end

-- The list has the one held longest first.
local function explain_old_workers(pool)
  local count, longest = 0, nil
  for _, connection in ipairs(pool.connections) do
    if connection.draining and connection.held_for >= LONG_HOLD then
      count, longest = count + 1, longest or connection
    end
  end
  local format = "Workers from before a reload still hold %s, the longest for %.0f s."
  return longest
    and verdict(
      "warning",
      longest.running and "database" or "client",
      format,
      connections(count),
      longest.held_for
    )
end

---@param pool table a pool of the status, with its busiest client first
---@return { level: "ok"|"warning"|"critical", cause?: "database"|"client"|"key"|"kind"|"pool"|"policy"|"operator", message: string }
return function(pool)
  local recent, blocker = pool.recent, own_blocker(pool)
  if pool.down then
    return verdict("critical", "database", "The database cannot be reached: %s", pool.last_error or "")
  elseif pool.paused then
    return verdict("warning", "operator", "The pool is paused, with %d waiting.", pool.waiting)
  elseif refusal_rate(pool) > 0 then
    return explain_waiting(pool, "critical", "Callers are being refused")
  elseif math.max(pool.oldest_wait, recent.wait_p99) >= NOTICEABLE_WAIT then
    return explain_waiting(pool, "warning", "Callers are waiting")
  elseif blocker and holds_on(blocker) and long_holds(pool) > 0 then
    return verdict("warning", blame(blocker), "Statements wait for a lock: %s.", describe_blocker(blocker))
  elseif pool.policy and pool.policy.error then
    return verdict("warning", "policy", "The policy fails: %s", pool.policy.error)
  elseif (pool.leaked or 0) > 0 then
    return verdict("warning", "client", "Leaked leases hold %s.", connections(pool.leaked))
  elseif not pool.warmed then
    return verdict("warning", "pool", "The pool is opening its first connections.")
  end
  return explain_old_workers(pool) or verdict("ok", nil, "Callers get connections without delay.")
end
