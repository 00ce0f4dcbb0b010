-- Gives each caller that suffered in a second to a cause. A pool fills up in one process, so each is judged by itself.

local limits = require "cistern.review.limits"
local load = require "cistern.review.load"
local symptoms = require "cistern.review.symptoms"
local tables = require "cistern.base.tables"

local causes = {}

-- When one of these ends it leaves a queue, which would otherwise be taken for traffic, slow work or slow connects.
local BLOCKS = {
  down = true,
  pause = true,
  frozen = true,
  stall = true,
  leak = true,
  policy_cut = true,
  override_cut = true,
  configure_cut = true,
}
local RECOVERY = 3 -- seconds
local OWN_PROOF =
  { leak = true, down = true, pause = true, frozen = true, stall = true, deny = true, errors = true }
local CUTS =
  { budget = "budget", override = "override_cut", policy = "policy_cut", configuration = "configure_cut" }
local UNKNOWN = { cause = "unknown", facts = {} }

---@class cistern.review.Blame
---@field finding cistern.review.Finding
---@field victims number
---@field process cistern.review.Process
---@field kind string
---@field is_held? boolean the victims had their connections
---@field is_aftermath? boolean the cause was gone, so its facts are an earlier second's

---@class cistern.review.Causes
---@field private processes table<string, cistern.review.Process>
---@field private usual cistern.review.Usual
---@field private symptoms cistern.review.Symptoms
---@field private before table<string, table> by process: the main finding and the queue when it last suffered
local Causes = {}
Causes.__index = Causes

---@param processes table<string, cistern.review.Process>
---@param usual cistern.review.Usual
---@param watch cistern.review.Symptoms
---@return cistern.review.Causes
function causes.new(processes, usual, watch)
  return setmetatable({ processes = processes, usual = usual, symptoms = watch, before = {} }, Causes)
end

-- A smaller max is the cause if the larger one would have been enough, or if nothing else had changed.
local function with_size(finding, scene, since)
  local source, uncut = limits.source_of_max(scene, since)
  local facts, max = tables.merge(finding.facts, { source = source }), scene.second.max
  if CUTS[source] and uncut > max and facts.demand and finding.cause ~= "leak" then
    local demand = facts.demand * max / math.max(facts.max, 1)
    if finding.cause == "traffic" or demand <= uncut and (facts.finished or 0) > 0 then
      facts = { max = max, uncut = uncut, demand = demand, share = scene.second.fleet_share }
      facts.total = scene.process:option("budget.total", scene.second.overridden > 0)
      return { cause = CUTS[source], facts = facts }
    end
  end
  return { cause = finding.cause, subject = finding.subject, facts = facts }
end

local function explain_unserved(scene, name, explain_load, since)
  local rule, own = limits.rule(scene, name), explain_load(name)
  if own and own.cause == "stall" and own.facts.kinds[name] and not (rule and rule.cause == "deny") then
    return own
  end
  local limit = rule or limits.keys(scene, name) or limits.connects(scene) or limits.reserve(scene, name)
  if limit then
    local about = own and (own.subject == name or own.facts.holder == name) and own.facts or {}
    limit.facts.hold, limit.facts.usual = about.hold, about.usual
    return limit
  elseif scene.second.max == 0 then
    return with_size({ cause = "traffic", facts = { demand = 0, max = 0 } }, scene, since)
  end
  local finding = limits.is_crowded(scene) and explain_load()
  return finding and with_size(finding, scene, since) or UNKNOWN
end

local function explain_failures(name, kind, own)
  if kind.query_timeouts >= kind.errors / 4 and own and own.cause ~= "traffic" and own.cause ~= "kind" then
    return own
  end
  local share, timeouts =
    kind.errors / math.max(kind.released, kind.errors), kind.query_timeouts / kind.errors
  return { cause = "errors", facts = { kinds = { [name] = true }, share = share, timeouts = timeouts } }
end

local function blame_process(scene, found, explain_load, since)
  local blames, state = {}, limits.state(scene)
  local unpaused = state and state.cause ~= "pause" and state -- a pause stops no call that runs
  for _, name in ipairs(tables.keys(scene.second.kinds)) do
    local kind, unserved, held, failed = scene.second.kinds[name], 0, 0, 0
    local function blame(victims, finding, is_held)
      blames[#blames + 1] = {
        finding = finding or UNKNOWN,
        victims = victims,
        process = scene.process,
        kind = name,
        is_held = is_held,
      }
    end
    if found[name] then
      unserved, held, failed = symptoms.victims(found[name], kind)
    end
    if unserved > 0 then
      blame(unserved, state or explain_unserved(scene, name, explain_load, since))
    elseif scene.second.late > 0 then
      blame(math.max(kind.arrivals + kind.busy, 1), state)
    end
    if held > 0 then
      blame(held, unpaused or explain_load(name), true)
    end
    if failed > 0 then
      blame(failed, unpaused or explain_failures(name, kind, explain_load(name)))
    end
  end
  return blames
end

local function suffers(second, found)
  for name, symptom in pairs(found) do
    if second.kinds[name] and math.max(symptoms.victims(symptom, second.kinds[name])) > 0 then
      return true
    end
  end
  return second.late > 0 and next(second.kinds) ~= nil
end

-- Leaves a queue that is only draining with the cause that built it up. Returns what the next second needs for that.
local function carry_over(blames, second, before)
  local main, since = nil, before and second.time - before.seen or math.huge
  local is_next = before and before.time == second.time - 1
  local is_recovering = since <= RECOVERY or is_next and second.waiting <= before.waiting * 0.9
  local has_cleared = is_next and second.waiting == 0 and before.waiting > 0
  for _, blame in ipairs(blames) do
    local cause = blame.finding.cause
    local is_carried = has_cleared or is_recovering and BLOCKS[before.finding.cause]
    if is_carried and not OWN_PROOF[cause] and cause ~= before.finding.cause then
      blame.finding, blame.is_aftermath = before.finding, true
    end
    main = main and main.victims >= blame.victims and main or blame
  end
  local seen = main.is_aftermath and before.seen or second.time
  return { time = second.time, waiting = second.waiting, finding = main.finding, seen = seen }
end

---@param second cistern.recording.Second
---@param among cistern.recording.Among
---@param found table<string, cistern.review.Symptom>
---@param since number when the trouble began
---@return cistern.review.Blame[]
function Causes:of(second, among, found, since)
  local scenes, group, explained = {}, {}, {}
  for id in pairs(second.arrivals_by_process) do
    local part, process = second.processes == 1 and second or among { [id] = true }, self.processes[id]
    if suffers(part, found) then
      scenes[id] = { process = process, second = part, rules = process:rules_in_force() }
    end
  end
  local function explain_load(victim)
    group.group = group.group or among(scenes)
    group.all, group.usual, group.symptoms = second, self.usual, self.symptoms
    explained[victim or false] = explained[victim or false] or load.explain(group, victim)
    return explained[victim or false]
  end
  local blames = {}
  for _, scene in ipairs(tables.values(scenes)) do
    local own = blame_process(scene, found, explain_load, since)
    self.before[scene.process.id] = carry_over(own, scene.second, self.before[scene.process.id])
    for _, blame in ipairs(own) do
      blames[#blames + 1] = blame
    end
  end
  return blames
end

return causes
