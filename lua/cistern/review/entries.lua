-- A recorded event in words.

local figures = require "cistern.output.figures"
local tables = require "cistern.base.tables"
local words = require "cistern.review.words"

local entries = {}

---@class cistern.review.Entry
---@field time number
---@field who "policy"|"operator"|"budget"|"database"|"process"|"application"|"recording"
---@field type string
---@field text string
---@field applied? boolean for a decision
---@field processes integer in how many it happened
---@field count integer how often, in all of them
---@field order integer among those of the same time
---@field file? string of a policy
---@field is_reload? boolean for a start
---@field key? string what makes two of them the same, if not the text
---@field repeats? boolean a run of them is one entry

local function options_text(options, names)
  return table.concat(
    tables.map(names or tables.keys(options), function(name)
      return ("%s %s"):format(name, options[name] or "unset")
    end),
    ", "
  )
end

local function rules_text(rules, names)
  return words.list(tables.map(names or tables.keys(rules), function(name)
    return ("%s %s"):format(
      words.name(name),
      rules[name] and ("(%s)"):format(options_text(rules[name])) or "removed"
    )
  end))
end

local function settings_text(options, rules)
  local parts = { options ~= "" and options or nil }
  parts[#parts + 1] = rules ~= "" and "rule " .. rules or nil
  return table.concat(parts, "; ")
end

local function changed(old, new, text_of)
  local names = {}
  for _, name in ipairs(tables.keys(tables.merge(old, new))) do
    names[#names + 1] = (old[name] and text_of(old[name])) ~= (new[name] and text_of(new[name])) and name
      or nil
  end
  return names
end

local function because(event)
  return event.reason and event.reason ~= "" and (": %s"):format(event.reason) or ""
end

local SAY = {}

function SAY.settings(event, before)
  local rules = event.clients or {}
  local text = before
    and settings_text(
      options_text(event.options, changed(before.options, event.options, tostring)),
      rules_text(rules, changed(before.clients or {}, rules, options_text))
    )
  return text and text ~= "" and { who = "operator", text = "Configured " .. text } or nil
end

function SAY.policy(event)
  local text = event.file and ("Loaded %s (%s)"):format(event.file, (event.hash or ""):sub(1, 12))
    or event.hash and ("Loaded a script (%s)"):format(event.hash:sub(1, 12))
  return { who = "policy", text = text or "Removed", file = event.file }
end

local function decision_text(event, verb)
  local set = settings_text(options_text(event.options or {}), rules_text(event.clients or {}))
  return (set == "" and "Left the configured settings" or verb .. set)
    .. (event.window and (" in the window %s"):format(words.name(event.window)) or "")
end

function SAY.dry_run(event)
  local text = decision_text(event, "In a dry run, would have set ")
  return { who = "policy", text = text .. because(event), key = text }
end

function SAY.decision(event)
  local text = decision_text(event, "Set ")
  local applied = event.applied ~= false
  return { who = "policy", text = text .. because(event), applied = applied, key = tostring(applied) .. text }
end

function SAY.policy_error(event)
  return {
    who = "policy",
    text = "Failed, and the last good settings stayed: " .. (event.message or "?"),
    repeats = true,
  }
end

local ACTIONS = {
  override = "Overrode the policy",
  end_override = "Ended the override",
  pause = "Paused the pool",
  resume = "Resumed the pool",
  kill = "Killed connections",
  set_params = "Set the policy's parameters",
}

function SAY.action(event)
  local options = options_text(event.options or {})
  local text = (ACTIONS[event.action] or event.action)
    .. (options ~= "" and " with " .. options or "")
    .. (event.duration and " for " .. figures.duration(event.duration) or "")
  local key = event.action .. options .. because(event)
  return {
    who = "operator",
    text = text .. because(event),
    key = key,
    killed = event.action == "kill" and event.count or nil,
  }
end

-- The policy's and the operators' resizes have entries as decisions and actions.
function SAY.resize(event)
  local is_joining = (event.reason or ""):find "joining" -- a member has no share until it has joined
  if event.source == "budget" and not is_joining and (event.max or 0) < (event.from_max or 0) then
    local text = ("Cut a process's max from %.0f to %.0f"):format(event.from_max, event.max or 0)
    return { who = "budget", text = text, key = "", repeats = true }
  elseif event.source == "override" and event.reason == "the override ended" then
    return { who = "operator", text = "The override ran out" }
  end
end

function SAY.down(event)
  return { who = "database", text = "Could not be reached" .. (event.cause and ": " .. event.cause or "") }
end

function SAY.up(event)
  local after = event.down_for and " after " .. figures.duration(event.down_for) or ""
  return { who = "database", text = "Was back" .. after, key = "" }
end

function SAY.leak(event)
  local text = ("A leaked lease%s was %s"):format(
    event.kind and " of " .. words.name(event.kind) or "",
    event.action or "reported"
  )
  return { who = "application", text = text, repeats = true }
end

function SAY.skipped()
  return { who = "recording", text = "Events came too fast, and some were left out", repeats = true }
end

function SAY.start()
  return { who = "process", text = "Started" }
end

SAY["end"] = function()
  return { who = "process", text = "Closed the pool" }
end

---@param event cistern.recording.Event
---@param settings? cistern.recording.Event the settings that were in force before
---@return table? entry nil if the event is not worth one
function entries.of(event, settings)
  local entry = SAY[event.type] and SAY[event.type](event, settings)
  if entry then
    entry.time, entry.type = event.time, event.type
  end
  return entry
end

return entries
