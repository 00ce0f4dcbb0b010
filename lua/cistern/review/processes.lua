-- Each process's life, and the settings and rules that are in force in it.

local tables = require "cistern.base.tables"

local processes = {}

local DEFAULTS = { max = "10", limit = "64", max_per_key = "2" }
local RECENT = 120 -- seconds in which a lower max still counts as a cut

---@class cistern.review.Process
---@field id string
---@field host string
---@field pid? number
---@field configured table<string, string>
---@field rules table<string, table<string, string>> the configured ones
---@field decided table<string, string>
---@field decided_rules table<string, table<string, string>>
---@field override table<string, string>
---@field named table<string, true> kinds that are statements or places, but whose callers had names
---@field clients table<string, true> kinds that are clients
---@field cut? { source: string, from: number, time: number }
---@field last? integer the latest second that it recorded
---@field among? integer how many processes recorded that second
---@field last_call? integer its latest second with a caller
---@field started? number
---@field closed? boolean
---@field goes_on? boolean it recorded more after the period
---@field down_cause? string of the latest outage
---@field came_up? number when that ended
---@field resumed? number when the latest pause did
local Process = {}
Process.__index = Process

local TAKE = {}

function TAKE.start(process, event)
  process.started = event.time
end

TAKE["end"] = function(process)
  process.closed = true
end

function TAKE.settings(process, event)
  process.configured, process.rules = event.options, event.clients or {}
end

-- Ids are few, and a name goes when its id is given to another.
function TAKE.kind(process, event)
  local old = process.names[event.id] or event.name
  process.clients[old], process.named[old], process.names[event.id] = nil, nil, event.name
  process.clients[event.name], process.named[event.name] = event.client or nil, event.named or nil
end

function TAKE.policy(process, event)
  if not event.file and not event.hash then
    process.decided, process.decided_rules = {}, {}
  end
end

function TAKE.decision(process, event)
  process.decided, process.decided_rules = event.options or {}, event.clients or {}
end

function TAKE.action(process, event)
  if event.action == "override" then
    process.override = event.options or {}
  elseif event.action == "resume" then
    process.resumed = event.time
  end
end

function TAKE.resize(process, event)
  process:note_cut(event.source, event.from_max or 0, event.max or 0, event.time)
end

function TAKE.down(process, event)
  process.down_cause = event.cause
end

function TAKE.up(process, event)
  process.came_up = event.time
end

---@param all table<string, cistern.review.Process>
---@param event { process: string, host: string, pid?: number }
---@return cistern.review.Process
function processes.find(all, event)
  -- stylua: ignore
  all[event.process] = all[event.process] or setmetatable({
    id = event.process, host = event.host, pid = event.pid, configured = {}, rules = {}, decided = {},
    decided_rules = {}, override = {}, names = {}, named = {}, clients = {},
  }, Process)
  return all[event.process]
end

---@param event cistern.recording.Event
function Process:take(event)
  if TAKE[event.type] then
    TAKE[event.type](self, event)
  end
end

---@param name string of an option that is a count
---@param is_overridden? boolean
---@return number value infinite if it is off
---@return "override"|"policy"|"configuration" source
function Process:option(name, is_overridden)
  local override = is_overridden and self.override[name]
  local text = override or self.decided[name] or self.configured[name] or DEFAULTS[name]
  return tonumber(text) or math.huge,
    override and "override" or self.decided[name] and "policy" or "configuration"
end

---@return number
function Process:configured_max()
  return tonumber(self.configured.max or DEFAULTS.max) or 0
end

---@param source? string of a change of the max
---@param from number
---@param to number
---@param time number
function Process:note_cut(source, from, to, time)
  local cut = self.cut
  if to < from and (source == "policy" or source == "override" or source == "configure") then
    from = cut and time - cut.time <= RECENT and math.max(cut.from, from) or from
    self.cut = { source = source, from = from, time = time }
  elseif source == "configure" then
    self.cut = nil
  end
end

---@param since number when the trouble began
---@param is_configured boolean whether the max in force is the configured one
---@return number max what it would be but for the policy and overrides, or was until it was cut shortly before
function Process:uncut_max(since, is_configured)
  local cut = self.cut
  local counts = cut and cut.time >= since - RECENT and (cut.source == "configure") == is_configured
  return math.max(self:configured_max(), cut and counts and cut.from or 0)
end

---@class cistern.review.Rule
---@field name string
---@field is_policy boolean
---@field deny boolean
---@field max? number
---@field reserve number

---@return table<string, cistern.review.Rule>
function Process:rules_in_force()
  local rules = {}
  for name, keys in pairs(tables.merge(self.rules, self.decided_rules)) do
    rules[name] = {
      name = name,
      is_policy = self.decided_rules[name] ~= nil,
      deny = keys.deny == "true" and keys.on_violation ~= "log",
      max = keys.on_violation ~= "log" and tonumber(keys.max or "") or nil,
      reserve = tonumber(keys.reserve or "") or 0,
    }
  end
  return rules
end

---@return string
function Process:label()
  return ("%s on host %s"):format(self.pid and ("pid %.0f"):format(self.pid) or self.id, self.host)
end

return processes
