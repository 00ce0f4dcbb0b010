-- What a recording cannot speak for, in words.

local figures = require "cistern.output.figures"

local caveats = {}

local BEYOND = 1.25 -- times what was seen
local MOST_NAMES = 3

local function names_of(kinds, is_meant)
  local names, count = {}, 0
  for _, kind in ipairs(kinds) do
    if is_meant(kind) then
      count = count + 1
      names[#names + 1] = count <= MOST_NAMES and ("'%s'"):format(kind.name) or nil
    end
  end
  return count > 0
    and table.concat(names, ", ") .. (count > #names and (" and %d more"):format(count - #names) or "")
end

local function of_load(add, server, plan)
  local scale = plan.scale or 1
  if scale <= BEYOND then
    return
  end
  local opening = ("This load is beyond what the recording can speak for: %s times its traffic."):format(
    figures.number(scale)
  )
  if plan.model.curve then
    add("%s The model gives the database's capacity, but rows that were never hot may become so.", opening)
  elseif server.capacity then
    add(
      "%s The database is taken to keep the throughput that it had at its limit (%s calls at once), which may fall.",
      opening,
      figures.number(server.capacity)
    )
  else
    add(
      "%s The database as a whole never reached its limit there, with at most %s calls at work at once, so the "
        .. "rehearsal gives it none. Measure it with `cistern tune`, and pass --model.",
      opening,
      figures.number(server.most_work)
    )
  end
end

local function of_night(add, survey)
  if survey.recorded < survey.duration then
    add(
      "Nothing was recorded for %s of this period, which has no traffic here.",
      figures.duration(survey.duration - survey.recorded)
    )
  end
  if survey.down > 0 then
    add(
      "The database could not be reached for %s of the recording. That outage is not replayed.",
      figures.duration(survey.down)
    )
  end
  if survey.steered > 0 then
    add(
      "A pause or an override was in force for %s of the recording. It is not replayed.",
      figures.duration(survey.steered)
    )
  end
  if survey.failed > 0.01 * survey.arrivals then
    add("%s statements failed in the recording. Here they count as served.", figures.count(survey.failed))
  end
  local used = survey.settings[1]
  if used and used.arrivals < 0.99 * survey.arrivals then
    local share = figures.percent(used.arrivals / survey.arrivals)
    add(
      "The recorded pools had several sets of settings. This is the one that %s of the requests met.",
      share
    )
  end
  if used and (tonumber(used.options.pipeline) or 1) > 1 then
    add "The recorded pools let statements share a connection (`pipeline`). Here each takes its own."
  end
end

local function has_address_rule(settings)
  for name in pairs(settings and settings.clients or {}) do
    if name:match "^%(address %d+%)$" then
      return true
    end
  end
  return false
end

---@param survey cistern.fit.Survey
---@param kinds cistern.fit.Kind[]
---@param server cistern.fit.Server
---@param plan cistern.simulate.Plan
---@return string[]
function caveats.of(survey, kinds, server, plan)
  local list = {}
  local function add(format, ...)
    list[#list + 1] = format:format(...)
  end
  of_load(add, server, plan)
  local jammed = names_of(kinds, function(kind)
    return not kind.was_calm
  end)
  if jammed then
    add(
      "Callers of %s always queued, so the recording may not tell slow work from waits for a row. Include a calmer time.",
      jammed
    )
  end
  local unmeasured = names_of(kinds, function(kind)
    return not kind.is_measured
  end)
  if unmeasured then
    add("No call of %s ended in the recording, so it is taken to be quick.", unmeasured)
  end
  local of_many = has_address_rule(survey.settings[1])
    and names_of(kinds, function(kind)
      return (survey.declared[kind.name] or {}).named
    end)
  if of_many then
    add(
      "The recording has no addresses, so rules for addresses do not hold back the callers of %s here.",
      of_many
    )
  end
  of_night(add, survey)
  return list
end

return caveats
