-- What a run has met and what it has found, in memory that does not grow with its length.

local process = require "spec.support.process"
local tables = require "cistern.base.tables"

local Tally = {}
Tally.__index = Tally

local EXAMPLES = 2
local TRAITS =
  { "work", "place", "way", "holder", "drop", "pool", "in_transaction", "spoiled", "kill_after", "impatient" }

local function describe(job)
  local traits = {}
  for _, name in ipairs(TRAITS) do
    traits[#traits + 1] = job[name] and (type(job[name]) == "string" and name .. " " .. job[name] or name)
      or nil
  end
  return ("job %d (%s; %.2f s): "):format(job.id, table.concat(traits, ", "), job.ended - job.began)
end

function Tally:count(group, name)
  self.counts[group] = self.counts[group] or {}
  self.counts[group][name] = (self.counts[group][name] or 0) + 1
end

--- A failure of the named audit, by a job or by none. Each kind of work gives a few examples.
function Tally:problem(audit, job, text)
  local at, kind = (job and job.ended or process.now()) - self.started, job and job.work or "other"
  local found = self.audits[audit] or { count = 0, first = at, examples = {}, shown = {} }
  self.audits[audit], found.count, found.first = found, found.count + 1, math.min(found.first, at)
  found.shown[kind] = (found.shown[kind] or 0) + 1
  if found.shown[kind] <= EXAMPLES then
    table.insert(found.examples, ("at %.1f s, %s%s"):format(at, job and describe(job) or "", text))
  end
end

--- Those of `required`, a list of names for each group, that were never counted.
function Tally:missing(required)
  local missing = {}
  for _, group in ipairs(tables.keys(required)) do
    for _, name in ipairs(required[group]) do
      missing[#missing + 1] = not (self.counts[group] or {})[name] and group .. ": " .. name or nil
    end
  end
  return missing
end

--- A line for each group of counts.
function Tally:summary()
  local lines = {}
  for i, group in ipairs(tables.keys(self.counts)) do
    local parts = {}
    for j, name in ipairs(tables.keys(self.counts[group])) do
      parts[j] = ("%s %d"):format(name, self.counts[group][name])
    end
    lines[i] = ("%s: %s"):format(group:gsub("^.", string.upper), table.concat(parts, ", "))
  end
  return lines
end

--- A text for each audit that failed.
function Tally:problems()
  local texts = {}
  for i, audit in ipairs(tables.keys(self.audits)) do
    local found = self.audits[audit]
    local FAILED = "FAILED, %s: %d, the first at %.1f s\n  %s"
    texts[i] = FAILED:format(audit, found.count, found.first, table.concat(found.examples, "\n  "))
  end
  return texts
end

return function()
  return setmetatable({ started = process.now(), counts = {}, audits = {} }, Tally)
end
