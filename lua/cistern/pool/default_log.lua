-- What a pool writes to the log with no logger: violations of the client rules that name a level in `log`, and
-- trouble with its recording or its credentials.
local pool_log = require "cistern.output.pool_log"

local LEVELS = { info = true, warn = true, error = true }

local default_log = {}

local function write_violation(event)
  if not LEVELS[event.level] then
    return
  end
  local text = ("client '%s' broke %s in the rule '%s' (action: %s; %d more not shown)"):format(
    event.client,
    event.reason,
    event.rule,
    event.action,
    event.suppressed
  )
  pool_log(event.pool, text, event.level)
end

local function write_record_error(event)
  pool_log(event.pool, event.message, "error")
end

---Writes the first failure of a run, the second, the fourth, and so on.
---@param pool string its name
---@param event { message: string, failures: integer }
function default_log.credentials_error(pool, event)
  local failures = event.failures
  while failures % 2 == 0 do
    failures = failures / 2
  end
  if failures == 1 then
    pool_log(pool, ("%s (%d in a row)"):format(event.message, event.failures), "error")
  end
end

---Adds only the hooks that these options ask for, since a hook costs every call a little.
---@param pool cistern.Pool
---@param clients? table rules that the pool has accepted
---@param record? string|false
function default_log.attach_if_asked(pool, clients, record)
  if record then
    pool:on("record_error", write_record_error)
  elseif record == false then
    pool:off("record_error", write_record_error)
  end
  for _, rule in pairs(clients or {}) do
    if type(rule.log) == "string" and LEVELS[rule.log:lower()] then
      pool:on("violation", write_violation)
      return
    end
  end
end

return default_log
