-- One sentence on how a pool is doing, and whether the database, a client or the pool's size is the cause.
local totals = require "cistern.monitor.totals"

local NOTICEABLE_WAIT = 0.1
local LONG_HOLD = 1
local SLOWDOWN = 3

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

local function explain_waiting(pool, level, symptom)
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
  elseif pool.total < pool.max and pool.connecting > 0 then
    return verdict(level, "pool", "%s while the pool opens more connections.", symptom)
  elseif pool.idle > pool.busy then
    return verdict(level, "client", "%s beside idle connections: see the clients and the workers.", symptom)
  end
  local bound = pool.max >= pool.limit and "limit"
    or pool.fleet and pool.max >= pool.fleet.share - pool.processes and "share of the budget"
    or "max"
  return verdict(level, "pool", "%s: the pool is at its %s, %d connections.", symptom, bound, pool.max)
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
---@return { level: "ok"|"warning"|"critical", cause?: "database"|"client"|"pool"|"policy"|"operator", message: string }
return function(pool)
  local recent = pool.recent
  local refusals = recent.timeout_rate + recent.rejection_rate
  if pool.down then
    return verdict("critical", "database", "The database cannot be reached: %s", pool.last_error or "")
  elseif pool.paused then
    return verdict("warning", "operator", "The pool is paused, with %d waiting.", pool.waiting)
  elseif refusals > 0 then
    return explain_waiting(pool, "critical", "Callers are being refused")
  elseif math.max(pool.oldest_wait, recent.wait_p99) >= NOTICEABLE_WAIT then
    return explain_waiting(pool, "warning", "Callers are waiting")
  elseif pool.policy and pool.policy.error then
    return verdict("warning", "policy", "The policy fails: %s", pool.policy.error)
  elseif (pool.leaked or 0) > 0 then
    return verdict("warning", "client", "Leaked leases hold %s.", connections(pool.leaked))
  elseif not pool.warmed then
    return verdict("warning", "pool", "The pool is opening its first connections.")
  end
  return explain_old_workers(pool) or verdict("ok", nil, "Callers get connections without delay.")
end
