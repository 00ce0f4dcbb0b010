-- `cistern tune`: reads the workload from the flags, measures it, and saves the model.

local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"
local files = require "cistern.base.files"
local flags = require "cistern.cli.flags"
local model = require "cistern.simulate.model"
local progress = require "cistern.cli.progress"
local summary = require "cistern.tune.summary"
local tune = require "cistern.tune"

local throw, try = exceptions.throw, exceptions.try

local command = {}

local DEFAULT_MODEL = "cistern-model.json"
local MAX_SQL = 1024 * 1024

local function range(_, text)
  local low, high = text:match("^(%-?%d+)%.%.(%-?%d+)$")
  low, high = tonumber(low or ""), tonumber(high or "")
  if low and low <= high and math.max(-low, high) < 2 ^ 52 then
    return { low = low, high = high }
  end
  return nil, ("--random takes LOW..HIGH, such as 1..100000, not '%s'"):format(text)
end

---@param parser table
function command.define(parser)
  local flag = flags.of(parser)
  parser:usage("Usage: cistern tune --url URL [OPTIONS]")
  flag.text("--url", "The database: a libpq URI or key=value string.", "URL"):count(1)
  parser:mutex(
    flag.text("--sql", "One request's SQL. It really runs, many times. The default only reads.", "SQL"),
    flag.text("--file", "The same, from a file.", "FILE")
  )
  flag
    .text("--random", "A random whole number for $1; repeat it for $2 and on.", "LOW..HIGH", range)
    :count "0-32"
  parser:flag("--atomic", "Send the statements and their commit in one round trip, as pool:atomic does.")
  flag.whole("--limit", "The largest size to try (64).", 1, 1024)
  flag.duration("--duration", "How long to measure each size (2s).", 0.01, 3600, "from 10ms to an hour")
  flag.whole("--processes", "Divide the recommendation among this many processes (1).", 1, 10000)
  parser:mutex(
    flag.text("--save", ("Where to save the model for `simulate` (%s)."):format(DEFAULT_MODEL), "FILE"),
    parser:flag("--no-save", "Save no model.")
  )
  parser:flag("--json", "Print the results as JSON.")
  flag.text("--report", "Write a self-contained page with the curve.", "FILE.html")
end

local function read_sql(args)
  local sql = args.sql
  if args.file then
    local text = try(files.read(args.file, MAX_SQL + 1))
    sql = #text <= MAX_SQL and text:gsub("^\239\187\191", "") or throw("%s: larger than 1 MB", args.file)
  end
  if sql and #core.scan_statements(sql) == 0 then
    throw "the SQL is empty"
  elseif sql and sql:find("\0", 1, true) then
    throw "the SQL has a zero byte; save the file as UTF-8"
  elseif not sql and (#args.random > 0 or args.atomic) then
    throw("%s needs --sql or --file", args.atomic and "--atomic" or "--random")
  end
  return sql
end

---@param args table
---@return integer? status
---@return string? message
function command.run(args)
  local sql = read_sql(args)
  local save = not args.no_save and (args.save or DEFAULT_MODEL) or nil
  if save and save == args.report then
    throw "--report would overwrite the model; give it a file of its own"
  end
  for _, path in pairs { save, args.report } do
    try(files.check_writable(path, { args.file }))
  end

  local plan = {
    url = args.url,
    sql = sql,
    ranges = args.random,
    atomic = args.atomic,
    limit = args.limit or 64,
    duration = args.duration or 2,
    processes = args.processes or 1,
    progress = progress.show,
  }
  local result = progress.during(tune.run, plan)
  io.stdout:write(args.json and summary.json(plan, result) or summary.text(plan, result))
  -- A model that cannot be saved must not cost the report too.
  local saved, message = true, nil ---@type boolean?, string?
  if save then
    saved, message = files.write(save, model.encode(result.model))
  end
  if save and saved and not args.json then
    io.stdout:write(("Saved the model: pass --model %s to `cistern simulate`.\n"):format(save))
  end
  if args.report then
    try(files.write(args.report, summary.html(plan, result)))
  end
  return saved and exit_status.DONE or nil, message
end

return command
