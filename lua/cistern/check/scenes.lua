-- Makes up scenes from a script's hints. A scene is a few facts about a sample, such as that the client "checkout"
-- has 51 callers waiting; figures.lua supplies the rest.
local dates = require "cistern.base.dates"
local figures = require "cistern.check.figures"
local hints = require "cistern.check.hints"
local host = require "cistern.policy.host"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

---@class cistern.check.Fact
---@field part string one of hints.PARTS, or "crowd"; or of the pool itself: "clock", "param", "size" or "rules"
---@field name? string|integer which work, key, blocker or replica
---@field field? string without one, the part is only said to be there
---@field value? any
---@field lasts? number for how long a clock's time holds

---@alias cistern.check.Scene cistern.check.Fact[]

local scenes = {}

local MOST_FACTS, MOST_LISTED, MOST_CROWD, LARGEST = 24, 8, 48, 1e9
local NEAR = 6 -- rows above a branch, in which its conditions are looked for
local STOCK = { 0, 0, 0.001, 0.05, 0.5, 1, 1, 2, 5, 30, 200, 5000 }
local FACTORS = { 1, 1, 1, 1.05, 1.05, 1.05, 0.95, 0.95, 2, 2, 0.5, 10, 100, 0.0105, 0.00105 }
local LOAD = { "throughput", "busy", "waiting", "arrival_rate", "hold_mean" }
local LISTED = { key = true, blocker = true, replica = true }
local REPLICA_STATES = { "serving", "lagging", "down", "unknown" }
local TEXTS = {
  lock = { "relation", "transactionid", "tuple", "advisory" },
  mode = { "AccessExclusiveLock", "ExclusiveLock", "ShareLock", "RowExclusiveLock" },
  state = { "active", "idle", "idle in transaction", "idle in transaction (aborted)", "prepared" },
}

---@class cistern.check.Maker
---@field private subject cistern.check.Subject
---@field private hints cistern.check.Hints
---@field private starts cistern.check.Fact[]
---@field private now number
---@field private seed integer
---@field private row integer that the next facts are aimed at
local Maker = {}
Maker.__index = Maker

---A whole number from 1 to `most`. Lua's own differ between its versions.
---@param most integer
---@return integer
function Maker:roll(most)
  self.seed = self.seed * 48271 % 2147483647
  return math.floor(self.seed / 2147483647 * most) + 1
end

---@generic T
---@param list T[]
---@return T
function Maker:any(list)
  return list[self:roll(#list)]
end

-- A value of this type from the row itself, from above the branch or from anywhere, in that order of likelihood.
---@return any
function Maker:value(value_type, row)
  for _ = 1, 6 do
    local choice = self:roll(10)
    local list = choice <= 5 and self.hints.values[row]
      or choice <= 8 and self.hints.values[self.row - self:roll(NEAR) + 1]
      or choice > 8 and self.hints[value_type .. "s"]
    local value = list and self:any(list)
    if type(value) == value_type then
      return value
    end
  end
end

function Maker:number(field_type, row)
  local number = self:roll(5) > 1 and self:value("number", row)
  number = math.min(number and number * self:any(FACTORS) or self:any(STOCK), LARGEST)
  if field_type == "count" then
    return math.max(math.floor(number + self:any { 0.5, 0.5, 1, 1, -0.5 }), 0)
  end
  return field_type == "share" and math.min(number, 1) or number
end

-- No rule can have some names that a client can, such as a path. Those are given only to a script that asks for them.
local function can_be_named(name, is_asked_for)
  return name
    and name ~= ""
    and name ~= "*"
    and not name:find "%c"
    and (is_asked_for or not name:find "/" and not host.check_decision { clients = { [name] = {} } })
end

function Maker:name(part, scene, row)
  if LISTED[part] then
    return self:roll(4) > 1 and 1 or math.max(math.min(self:number("count", row), MOST_LISTED), 1)
  elseif part ~= "work" then
    return nil
  end
  local choice, present = self:roll(10), {}
  for _, fact in ipairs(scene) do
    present[#present + 1] = fact.part == "work" and fact.name or nil
  end
  local name = choice <= 5 and self:any(present)
    or choice <= 7 and self:any(self.subject.sought.name)
    or choice <= 9 and self:value("string", row)
  local fits = can_be_named(name, choice <= 7) and name ~= figures.STATEMENT
  return fits and name or self:any { "web", "jobs" }
end

function Maker:field(part, name, field, row)
  local field_type = hints.PARTS[part][field]
  local value
  if field_type == "flag" then
    value = self:roll(4) > 1
  elseif field_type == "text" then
    local texts = part == "replica" and field == "state" and REPLICA_STATES or TEXTS[field]
    value = texts and self:any(texts) or self:value("string", row)
    value = value ~= "" and value or "text"
  else
    value = self:number(field_type, row)
  end
  return { part = part, name = name, field = field, value = value }
end

-- A time that the script's own numbers and strings point to.
function Maker:time(row)
  local time = tonumber(self:any(self.subject.sought.time) or self:value("number", row)) or 0
  if time > 1e9 and time < 1e10 and self:roll(4) > 1 then
    return math.floor(time) + self:any { -90, -2, 0, 0, 90 }
  end
  local function pick(least, most)
    local number = self:roll(4) > 1 and self:value("number", row)
    local fits = number and number >= least and number <= most
    return fits and math.floor(number) or least + self:roll(most - least + 1) - 1
  end
  return hints.time(self.now, pick, self:value("string", row))
end

-- A script that reads the clock is also shown the inside of a window, at such a time of day or near its end.
function Maker:clock(row)
  local start, choice = self:any(self.starts), self:roll(4)
  if start and (choice == 1 or not (self.hints.words.time or self.hints.words.date)) then
    return start
  end
  local time = self:time(row)
  if start and choice > 2 then
    local into = math.min((time - start.value) % dates.DAY, math.max(start.lasts - 30, 0))
    return { part = "clock", value = start.value + into, lasts = start.lasts - into }
  end
  return { part = "clock", value = time, lasts = 60 }
end

function Maker:param(row)
  local given = self.subject.setup.params
  local name = self:roll(2) == 1 and self:any(tables.keys(given)) or self:any(self.subject.sought.param)
  local value_type = given[name] ~= nil and type(given[name]) or self:any { "boolean", "number", "string" }
  local value = value_type == "number" and self:number("count", row)
    or value_type == "string" and self:value("string", row)
    or not given[name]
  return name and { part = "param", field = name, value = value }
end

-- One fact about something that the script mentions.
function Maker:fact(mention, scene)
  local word, row, holder = mention.word, mention.row, hints.HOLDERS[mention.word]
  if word == "time" or word == "date" then
    return self:clock(row)
  elseif word == "params" then
    return self:param(row)
  elseif word == "configured" then
    local name = self:name("work", scene, row)
    return { part = "rules", value = self:roll(4) > 1 and can_be_named(name) and name or "*" }
  elseif holder == "work" and self:roll(12) == 1 then
    return { part = "crowd", field = "size", value = math.min(self:number("count", row), MOST_CROWD) }
  elseif holder then
    return { part = holder, name = self:name(holder, scene, row) }
  elseif word == "limit" or word == "max" and self:roll(2) == 1 then
    return { part = "size", value = math.max(math.min(self:number("count", row), 4096), 1) }
  end
  local part = self:roll(8) > 1 and mention.part or self:any(mention.parts)
  local name = part == mention.part and mention.name
  local fits = part == "work" and type(name) == "string" and can_be_named(name, true)
    or LISTED[part] and schema.is_within(tonumber(name) or 0, 1, MOST_LISTED)
  return self:field(part, fits and name or self:name(part, scene, row), word, row)
end

-- A mention a little above the row, or else any.
function Maker:mention()
  local mentions = self.hints.mentions
  local low, high = 0, #mentions
  while low < high do
    local middle = math.ceil((low + high) / 2)
    low, high =
      mentions[middle].row <= self.row and middle or low,
      mentions[middle].row <= self.row and high or middle - 1
  end
  return self:roll(4) > 1 and mentions[low + 1 - self:roll(self:roll(NEAR + 2))] or self:any(mentions)
end

local function same_subject(a, b)
  return a.part == b.part and a.name == b.name and a.field == b.field
end

local HELD = { busy = true, concurrency = true, total = true, idle = true, connecting = true }

---A scene like this one, with a few facts changed in the hope of reaching a row.
---@param scene cistern.check.Scene
---@param row integer
---@return cistern.check.Scene
function Maker:vary(scene, row)
  local varied = tables.copy(scene)
  local function put(fact)
    for i = #varied, 1, -1 do
      if same_subject(varied[i], fact) or #varied >= MOST_FACTS and i == 1 then
        table.remove(varied, i)
      end
    end
    varied[#varied + 1] = fact
  end
  self.row = row
  for _ = 1, self:roll(self:roll(5)) do
    local choice, mention, fact = self:roll(20), self:mention(), nil
    if choice == 1 and varied[1] then
      table.remove(varied, self:roll(#varied))
    elseif choice == 2 and self.starts[1] then
      fact = self:clock(row)
    elseif choice <= 4 or not mention then
      local part = self:any { "pool", "work" }
      fact = self:field(part, self:name(part, varied, row), self:any(LOAD), row)
    else
      fact = self:fact(mention, varied)
    end
    if fact then
      put(fact)
      if HELD[fact.field] and fact.value > 10 and self:roll(2) == 1 then -- it may need a larger pool
        put(
          self:roll(2) == 1 and { part = "size", value = 1024 }
            or { part = "pool", field = "overridden", value = true }
        )
      end
    end
  end
  return varied
end

---@param subject cistern.check.Subject
---@param found cistern.check.Hints
---@param starts cistern.check.Fact[] of the calendar's windows
---@param now number
---@return cistern.check.Maker
function scenes.maker(subject, found, starts, now)
  return setmetatable(
    { subject = subject, hints = found, starts = starts, now = now, seed = 20261111, row = 1 },
    Maker
  )
end

-- ---- In words ----

local PATHS = {
  pool = "s",
  key = "s.keys[%s]",
  blocker = "s.locks.blockers[%s]",
  replica = "s.replicas[%s]",
  param = "s.params",
}

local function show(value)
  return type(value) == "number" and ("%.6g"):format(value) or schema.show(value)
end

local function describe(fact)
  if fact.part == "clock" then
    return ("the time %s UTC"):format(dates.format(math.floor(fact.value)))
  elseif fact.part == "size" then
    return "a configured max of " .. fact.value
  elseif fact.part == "rules" then
    return "a configured rule for " .. show(fact.value)
  elseif fact.part == "crowd" then
    return ("%d more client%s"):format(fact.value, fact.value == 1 and "" or "s")
  elseif fact.part == "work" then
    return ("the kind %q%s"):format(
      fact.name,
      fact.field and (" at %s = %s"):format(fact.field, show(fact.value)) or ""
    )
  end
  local path = (PATHS[fact.part] or ("s." .. fact.part)):format(fact.name)
  local value = fact.field == "pid" and fact.value == 0 and "nil" or show(fact.value)
  return fact.field and ("%s.%s = %s"):format(path, fact.field, value) or path
end

---@param scene cistern.check.Scene|string
---@return string
function scenes.describe(scene)
  if type(scene) == "string" then
    return scene
  end
  return scene[1] and "with " .. table.concat(tables.map(scene, describe), ", ") or "after other samples"
end

return scenes
