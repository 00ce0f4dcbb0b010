-- Takes one copy of a script through the warm-up, the start and the end of each window to come.
local situations = require "cistern.check.situations"
local tables = require "cistern.base.tables"

local IDLE, SATURATED, figures_of = situations.IDLE, situations.SATURATED, situations.figures_of

local MOMENT = 0.125 -- seconds between the runs of a visit

local function sooner(a, b)
  return a.from < b.from or a.from == b.from and a.name < b.name
end

-- Where a window ends, one that it covered has its turn. Among many, other ends are left out.
local function list_visits(occurrences, now, are_few)
  local visits, covered_until = {}, 0
  table.sort(occurrences, sooner)
  local function add(time, name, lasts, window)
    visits[#visits + 1] = { from = math.max(time, now), name = name, lasts = lasts, window = window }
  end
  for index, o in ipairs(occurrences) do
    if o.warm_from < o.from and now < o.from then
      add(o.from - 1, "warming up for " .. o.name, 1)
    end
    add(o.from, o.name, o.to - math.max(o.from, now), o.window)
    local following = occurrences[index + 1]
    if are_few or not following or following.from < o.to or covered_until > o.to or o.cool_until > o.to then
      add(o.to, "after " .. o.name, math.max(o.cool_until - o.to, 1))
    end
    covered_until = math.max(covered_until, o.to)
  end
  table.sort(visits, sooner)
  return visits
end

---@param subject cistern.check.Subject
---@param agenda cistern.check.Agenda
---@param now number
---@return { count: integer, visited: integer, starts: cistern.check.Fact[] }
return function(subject, agenda, now)
  local trial, tour = subject:open(now), { count = #agenda.firsts, visited = 0, starts = {} }
  subject:allow(4)
  trial.pool.interval = MOMENT
  local are_few, seen = tour.count <= situations.FEW, {} -- then each is visited twice, and both idle and saturated
  for _, visit in ipairs(list_visits(tables.copy(are_few and agenda.coming or agenda.firsts), now, are_few)) do
    if not subject:can_go_on() then
      break
    end
    local start = { part = "clock", value = visit.from, lasts = visit.lasts }
    trial.pool.time = math.max(trial.pool.time, visit.from - MOMENT)
    for _, situation in ipairs(are_few and { IDLE, SATURATED } or { visit.window and SATURATED or IDLE }) do
      trial:run(("%s, %s"):format(visit.name, situation.name), { start }, 1, figures_of(situation, subject))
    end
    if visit.window and not seen[visit.window] then
      tour.visited, tour.starts[#tour.starts + 1], seen[visit.window] = tour.visited + 1, start, true
    end
  end
  trial:close()
  return tour
end
