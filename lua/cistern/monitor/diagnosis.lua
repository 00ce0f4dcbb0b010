-- How a pool is doing: the worst thing that is wrong with it in a sentence or two, and whatever else is.
-- What needs the token has been taken out of the pool before.
local waiting = require "cistern.monitor.waiting"

---@class cistern.Finding
---@field level "ok"|"warning"|"critical"
---@field cause? string
---@field message string
---@field also? cistern.Finding[]

-- An application may meet a conflict or a duplicate now and then.
local FEWEST_FAILURES, NOTICEABLE_FAILURES = 2, 0.01

-- By SQLSTATE or its class. The server's own message may hold a parameter.
local FAILURES = {
  ["08"] = "a broken connection",
  ["22"] = "a bad value",
  ["23"] = "a violated constraint",
  ["25"] = "a transaction in the wrong state",
  ["25006"] = "a write on a read-only server or transaction",
  ["40"] = "a conflict between transactions",
  ["40P01"] = "a deadlock",
  ["42"] = "a mistake in the SQL",
  ["42501"] = "a missing privilege",
  ["42703"] = "a missing column",
  ["42P01"] = "a missing table",
  ["53"] = "a server that is out of disk, memory or connections",
  ["55P03"] = "a lock that was not free in time",
  ["57"] = "a cancel or a shutdown",
  P0 = "an error that a function raised",
}

local connections = waiting.connections

local function verdict(level, cause, format, ...)
  return { level = level, cause = cause, message = format:format(...) }
end

-- A pause outlasts an outage, and then keeps callers waiting in its turn.
local function check_callers(pool)
  if pool.down then
    local pause = pool.paused and ", and the pool is paused, so callers will wait even once it is back" or ""
    return verdict(
      "critical",
      "database",
      "The database cannot be reached%s: %s",
      pause,
      pool.last_error or ""
    )
  elseif pool.paused then
    local is_refusing = pool.recent.timeout_rate + pool.recent.rejection_rate > 0
    local refusals = is_refusing and ", and callers are being refused" or ""
    local format = "The pool is paused, with %d waiting%s."
    return verdict(is_refusing and "critical" or "warning", "operator", format, pool.waiting, refusals)
  end
  return waiting.diagnose(pool)
end

local function check_statements(pool)
  local failed, all, code = pool.lately.failed, pool.lately.statements, pool.lately.code
  if failed >= FEWEST_FAILURES and failed >= all * NOTICEABLE_FAILURES then
    local meaning = FAILURES[code] or FAILURES[code:sub(1, 2)]
    local format = "%d of the latest %d statements failed, the last with %s%s."
    local level = failed >= all / 2 and "critical" or "warning"
    return verdict(level, "statement", format, failed, all, code, meaning and ", " .. meaning or "")
  end
end

local function check_workers(_, silent)
  local pids, longest, level = {}, 0, "warning"
  for index, worker in ipairs(silent) do
    pids[index], longest = ("%d"):format(worker.pid), math.max(longest, worker.silent_for)
    level = worker.state == "stalled" and "critical" or level
  end
  local format = pids[2] and "Workers %s have not answered for %.0f s: they are frozen or blocked%s."
    or "Worker %s has not answered for %.0f s: it is frozen or blocked%s."
  local left_out = level == "critical" and ", and left out of the figures" or ""
  return pids[1] and verdict(level, "worker", format, table.concat(pids, ", "), longest, left_out)
end

local function check_policy(pool)
  local policy = pool.policy or {}
  local what = policy.edit_failed and "The policy's file no longer loads, so the old script still runs"
    or policy.hash and "The policy fails"
    or "The policy has not loaded, so the configured sizes hold"
  return policy.error and verdict("warning", "policy", "%s: %s", what, policy.error)
end

local function check_leaks(pool)
  return (pool.leaked or 0) > 0
    and verdict("warning", "client", "Leaked leases hold %s.", connections(pool.leaked))
end

local function check_recording(pool)
  return pool.record_error
    and verdict("warning", "recording", "The recording is not being written: %s", pool.record_error)
end

local function check_credentials(pool)
  return pool.credentials_error
    and not pool.down
    and verdict("warning", "pool", "New connections are at risk, since the pool %s", pool.credentials_error)
end

local function check_replicas(pool)
  local problems = {}
  for _, server in ipairs(pool.servers or {}) do
    if server.is_replica and server.state ~= "serving" and (not pool.replica or server.pool == pool.name) then
      problems[#problems + 1] = ("%s is %s%s"):format(
        server.pool,
        server.state,
        server.reason and (" (%s)"):format(server.reason) or ""
      )
    end
  end
  return problems[1]
    and verdict("warning", "replica", "Reads go elsewhere, since %s.", table.concat(problems, ", and "))
end

local function check_warmth(pool)
  if not (pool.warmed or pool.down) then
    local problem = pool.last_error and ", and connects fail: " .. pool.last_error or "."
    return verdict("warning", "pool", "The pool is opening its first connections%s", problem)
  end
end

-- The list has the one held longest first.
local function check_old_workers(pool)
  local count, longest = 0, nil
  for _, connection in ipairs(pool.connections) do
    if connection.draining and connection.held_for >= waiting.LONG_HOLD then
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

---@type (fun(pool: table, silent: table[]): cistern.Finding|false|nil)[]
local CHECKS = {
  check_callers,
  waiting.turned_away,
  check_statements,
  check_policy,
  check_leaks,
  check_workers,
  check_recording,
  check_credentials,
  check_replicas,
  check_warmth,
}

---@param pool table a pool of the status, with its busiest client first
---@param silent { pid: integer, state: string, silent_for: number }[] the workers that have it, and do not answer
---@return cistern.Finding
return function(pool, silent)
  local findings, first = {}, 1
  for _, check in ipairs(CHECKS) do
    findings[#findings + 1] = check(pool, silent) or nil
  end
  for index = #findings, 1, -1 do
    first = findings[index].level == "critical" and index or first
  end
  local worst = table.remove(findings, first)
    or check_old_workers(pool)
    or waiting.foresee(pool)
    or verdict("ok", nil, "Callers get connections without delay.")
  worst.also = findings[1] and findings or nil
  return worst
end
