-- `cistern review`: tells what happened in a recording, for each of its pools.

local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"
local files = require "cistern.base.files"
local flags = require "cistern.cli.flags"
local recording_flags = require "cistern.cli.recording_flags"
local report = require "cistern.review.report"
local review = require "cistern.review"
local summary = require "cistern.review.summary"
local tables = require "cistern.base.tables"
local text = require "cistern.review.text"
local zones = require "cistern.base.zone"

local try = exceptions.try

local command = {}

---@param parser table
function command.define(parser)
  local flag = flags.of(parser)
  parser:usage("Usage: cistern review DIR... [OPTIONS]")
  parser
    :argument("folders", "What the option `record` wrote, from any number of hosts.")
    :argname("DIR")
    :args "+"
  recording_flags.define(parser)
  parser:group(
    "Output",
    flag.text("--timezone", "For the output, and for --from and --to (UTC).", "ZONE"),
    parser:flag("--json", "Print the review as JSON."),
    flag.text("--report", "Write a self-contained page with plots.", "FILE.html")
  )
end

local function is_worse(a, b)
  local first, second = select(2, a:worst(1)), select(2, b:worst(1))
  local lead = (first and first.severity or 0) - (second and second.severity or 0)
  return lead > 0 or lead == 0 and a.review.pool < b.review.pool
end

---@param args table
---@return integer status
function command.run(args)
  local zone = try(zones.find(args.timezone or "UTC"))
  local source = recording_flags.open(args.folders, args, zone)
  if args.report then
    if args.report:find "%.cistern$" then
      exceptions.throw("will not write over %s, which is named as a recording is", args.report)
    end
    try(files.check_writable(args.report, args.folders))
  end
  local summaries = tables.map(source.pool and { source.pool } or source.pools, function(pool)
    local one = source.pool and source
      or recording_flags.open(args.folders, tables.merge(args, { pool = pool }), zone)
    return summary.new(review.run(one), zone)
  end)
  table.sort(summaries, is_worse)
  io.stdout:write(
    args.json and text.json(summaries) or table.concat(tables.map(summaries, text.terminal), "\n\n")
  )
  if args.report then
    try(files.write(args.report, report.html(summaries)))
  end
  return exit_status.DONE
end

return command
