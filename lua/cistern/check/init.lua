-- `cistern check`: finds what a policy would get wrong on the night, with no database.
local core = require "cistern.core"
local explore = require "cistern.check.explore"
local files = require "cistern.base.files"
local find_misreads = require "cistern.check.reads"
local literal = require "cistern.policy.literal"
local new_agenda = require "cistern.check.agenda"
local new_subject = require "cistern.check.subject"
local scenes = require "cistern.check.scenes"
local situations = require "cistern.check.situations"
local source = require "cistern.check.source"
local tables = require "cistern.base.tables"
local take_tour = require "cistern.check.tour"

local check = {}

check.SECONDS = situations.SECONDS

---@class cistern.check.Report
---@field hash string
---@field results cistern.check.Result[]
---@field windows table[] the next ones
---@field tour { count: integer, visited: integer } of all the windows to come
---@field unreached integer[] lines
---@field peak { connections: integer, where: string }
---@field failures string[]
---@field notes string[] what is only worth knowing

local function list_notes(subject, results, tour, untried)
  local notes = {}
  local function add(format, ...)
    local text = format:format(...)
    notes[#notes + 1] = subject:is_news(text) and text or nil
  end
  for _, result in ipairs(results) do
    if result.grew then
      local where = result.window and (' in "%s"'):format(result.window) or ""
      add("it grows%s while the database is %s, which cannot help", where, result.situation)
    end
    if situations.is_cold(result) then
      local format = 'the warm-up of "%s" opens %d of the %d connections that it may use; a rush waits for the '
        .. "rest, unless the window has a higher min"
      add(format, result.window, result.warmed, result.largest)
    end
  end
  if subject.asked > results[1].pool.limit then
    add("it asks for more than the limit of %d, and is clamped; see --limit", results[1].pool.limit)
  end
  if tour.visited < tour.count and not subject.failures[1] then
    add("it is too slow to try in all of its %d windows; the first %d were tried", tour.count, tour.visited)
  elseif untried > 0 and not subject.failures[1] then
    add(
      "it is too slow to run for a minute in each window; the last %d got only a moment, and may grow further",
      untried
    )
  end
  for _, use in ipairs(rawget(_G, "jit") and {} or source.beyond_luajit(subject.source.tokens)) do
    add("line %d uses %s, which the LuaJIT in nginx lacks", use.line, use.text)
  end
  for _, line in ipairs(subject.log) do
    add("it logs: %s", line)
  end
  return notes
end

-- A calendar knows its windows only by name.
local function with_line(subject, misfit)
  local name, lines = misfit:match 'window "(.-)": ', {}
  for _, token in ipairs(subject.source.tokens) do
    lines[#lines + 1] = token.type == "string" and token.text == name and token.line or nil
  end
  return #lines == 1 and ("%s:%d%s"):format(subject.path, lines[1], misfit:sub(#subject.path + 1)) or misfit
end

local function describe(failure)
  local where = scenes.describe(failure.where)
  return ("%s%s: %s"):format(
    where,
    failure.is_late and failure.where[1] and ", after other samples" or "",
    failure.problem
  )
end

---@param path string
---@param setup cistern.check.Setup
---@param now number Unix time
---@param processes? integer
---@return cistern.check.Report? report
---@return string? message why the script does not load
function check.run(path, setup, now, processes)
  local script, problem = core.load_policy(path, now)
  if not script then
    return nil, problem
  end
  local subject =
    new_subject(path, source.read(assert(files.read(path, 2 ^ 20, "the policy"))), setup, processes)
  local suits, misfit = script:suits(assert(literal(subject:pool(now).configured)), now)
  if not suits then
    return nil, subject.advise(with_line(subject, misfit))
  end
  local agenda = new_agenda(subject, now)
  local usual = agenda:usual()
  local results, trials = situations.run(subject, usual), situations.run_windows(subject, agenda)
  agenda:close()
  local tour = take_tour(subject, agenda, now)
  for _, result in ipairs(trials.results) do
    results[#results + 1] = result
  end
  for _, turn in ipairs(trials.turns) do
    tour.starts[#tour.starts + 1] = turn
  end
  explore(subject, tour.starts, usual, now)
  for _, read in ipairs(find_misreads(subject.source.tokens)) do
    subject:fail("in a branch that no sample reached", read.problem, read.line)
  end
  return {
    hash = script:hash(),
    results = results,
    windows = agenda.windows,
    tour = tour,
    unreached = source.unreached(subject.source, subject.reached),
    peak = { connections = subject.peak.connections, where = scenes.describe(subject.peak.where or "") },
    failures = tables.map(subject.failures, describe),
    notes = list_notes(subject, results, tour, trials.untried),
  }
end

return check
