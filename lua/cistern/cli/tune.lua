-- `cistern tune`: reads the workload from the flags, measures it, and saves the model.

local cli = require "cistern.cli"
local model = require "cistern.simulate.model"
local output = require "cistern.simulate.output"
local summary = require "cistern.tune.summary"
local tune = require "cistern.tune"

local command = {}

local DEFAULT_MODEL = "cistern-model.json"
local MAX_SQL = 1024 * 1024

local function range(text)
  local low, high = text:match("^(%-?%d+)%.%.(%-?%d+)$")
  low, high = tonumber(low or ""), tonumber(high or "")
  if low and low <= high and math.max(-low, high) < 2 ^ 52 then
    return { low = low, high = high }
  end
  return nil, ("--random takes LOW..HIGH, such as 1..100000, not '%s'"):format(text)
end

---@param parser table
function command.define(parser)
  parser:usage("Usage: cistern tune --url URL [OPTIONS]")
  parser:option("--url", "The database: a libpq URI or key=value string."):argname("URL"):count(1)
  parser:mutex(
    parser
      :option("--sql", "One request's SQL. It really runs, many times. The default only reads.")
      :argname("SQL"),
    parser:option("--file", "The same, from a file."):argname("FILE")
  )
  parser
    :option("--random", "A random whole number for $1; repeat it for $2 and on.")
    :argname("LOW..HIGH")
    :count("0-32")
    :convert(range)
  parser
    :option("--limit", "The largest size to try (64).")
    :argname("N")
    :convert(cli.number("--limit", 1, 1024, true))
  parser
    :option("--duration", "How long to measure each size (2s).")
    :argname("TIME")
    :convert(cli.duration("--duration"))
  parser
    :option("--processes", "Divide the recommendation among this many processes (1).")
    :argname("N")
    :convert(cli.number("--processes", 1, 10000, true))
  parser:mutex(
    parser
      :option("--save", ("Where to save the model for `simulate` (%s)."):format(DEFAULT_MODEL))
      :argname("FILE"),
    parser:flag("--no-save", "Save no model.")
  )
  parser:flag("--json", "Print the results as JSON.")
  parser:option("--report", "Write a self-contained page with the curve."):argname("FILE.html")
end

local function read_sql(args)
  local sql = args.sql
  if args.file then
    local file, message = io.open(args.file, "rb")
    if not file then
      return nil, "cannot read " .. message
    end
    sql, message = file:read(MAX_SQL + 1)
    file:close()
    if message or #(sql or "") > MAX_SQL then
      return nil, ("%s: %s"):format(args.file, message or "larger than 1 MB")
    end
    sql = (sql or ""):gsub("^\239\187\191", "")
  end
  if sql and not sql:find("[^%s;]") then
    return nil, "the SQL is empty"
  elseif not sql and #args.random > 0 then
    return nil, "--random needs --sql or --file"
  end
  return sql
end

---@param args table
---@return integer? status
---@return string? message
function command.run(args)
  local sql, message = read_sql(args)
  local save = not args.no_save and (args.save or DEFAULT_MODEL) or nil
  if args.duration and not (args.duration >= 0.01 and args.duration <= 3600) then
    message = "--duration must be from 10ms to an hour"
  end
  for _, path in pairs { save, args.report } do
    message = message or select(2, output.check_writable(path, { args.file }))
  end
  if message then
    return nil, message
  end

  local plan = {
    url = args.url,
    sql = sql,
    ranges = args.random,
    limit = args.limit or 64,
    duration = args.duration or 2,
    processes = args.processes or 1,
    progress = output.progress,
  }
  local result, failure = tune.run(plan)
  output.progress()
  if not result then
    return nil, failure
  end
  io.stdout:write(args.json and summary.json(plan, result) or summary.text(plan, result))
  if save then
    message = select(2, output.save(save, model.encode(result.model)))
    if not message and not args.json then
      io.stdout:write(("Saved the model: pass --model %s to `cistern simulate`.\n"):format(save))
    end
  end
  message = args.report and select(2, output.save(args.report, summary.html(plan, result))) or message
  return not message and cli.DONE or nil, message
end

return command
