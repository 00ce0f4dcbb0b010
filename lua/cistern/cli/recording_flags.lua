-- The flags that choose a part of a recording.

local exceptions = require "cistern.base.exceptions"
local flags = require "cistern.cli.flags"
local recording = require "cistern.recording"
local times = require "cistern.trace.times"

local recording_flags = {}

---@param parser table
function recording_flags.define(parser)
  local text = flags.of(parser).text
  parser:group(
    "A recording",
    text("--pool", "The pool, if several were recorded.", "NAME"),
    text("--from", "Leave out what came before this, such as '2026-11-10 23:30'.", "DATE"),
    text("--to", "Leave out what came from this time on.", "DATE")
  )
end

local function read_time(flag, text, zone)
  local date = exceptions.try(times.given_date(flag, text))
  return date.zoned and date.time or zone:to_unix(date.time)
end

---Throws if there is no such recording.
---@param paths string[]
---@param args table
---@param zone cistern.Zone for dates that state none
---@return cistern.recording.Source
function recording_flags.open(paths, args, zone)
  local from = args.from and read_time("--from", args.from, zone)
  local to = args.to and read_time("--to", args.to, zone)
  if from and to and from >= to then
    exceptions.throw "--from must come before --to"
  end
  return recording.open(paths, { pool = args.pool, from = from, to = to })
end

return recording_flags
