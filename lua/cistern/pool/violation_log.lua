-- Writes violations of client rules to the log, for the rules that name a level in `log`.
local write_to_log = require "cistern.output.log"

local LEVELS = { info = true, warn = true, error = true }

local violation_log = {}

local function write(event)
  if not LEVELS[event.level] then
    return
  end
  local line = ("cistern: pool '%s': client '%s' broke %s in the rule '%s' (action: %s; %d more not shown)")
    :format(event.pool, event.client, event.reason, event.rule, event.action, event.suppressed)
    :gsub("%c", "?")
  write_to_log(line, event.level)
end

---Adds the hook that writes them if one of these rules asks for it, since a hook costs every call a little.
---@param pool cistern.Pool
---@param clients? table rules that the pool has accepted
function violation_log.attach_if_asked(pool, clients)
  for _, rule in pairs(clients or {}) do
    if type(rule.log) == "string" and LEVELS[rule.log:lower()] then
      pool:on("violation", write)
      return
    end
  end
end

return violation_log
