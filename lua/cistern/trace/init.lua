-- A traffic trace: requests over time. This finds out which format a file has, and hands it to that reader.

local access_log = require "cistern.trace.access_log"
local cloudwatch = require "cistern.trace.cloudwatch"
local exceptions = require "cistern.base.exceptions"
local json = require "cistern.output.json"
local prometheus = require "cistern.trace.prometheus"
local series = require "cistern.trace.series"
local sheet = require "cistern.trace.sheet"
local spans = require "cistern.trace.spans"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local uniq = require "cistern.trace.uniq"

local throw = exceptions.throw

local trace = {}

---@class cistern.TraceOptions
---@field format? "csv"|"log"|"uniq" by default, what the start of the file looks like
---@field column? string the count column's header, or its number from 1; or CloudWatch's statistic
---@field series? string|string[] the series to add up, each by its name or a part of it
---@field sum? boolean add up all series, even if their names suggest different things
---@field decimal? "point"|"comma"
---@field date_order? "dmy"|"mdy"|"ymd"
---@field gaps? "interpolate"|"zero" what missing rows mean. Without it, short gaps are interpolated
---@field per? number the values are rates per this many seconds
---@field values? "counts"|"counter" or they are counts per row, or a running total
---@field step? number the whole seconds by which an access log is counted
---@field to_utc? fun(wall: number, last?: boolean): number as a zone's `to_unix`. Without it, local times are UTC

---@class cistern.TraceSpan
---@field offset number seconds from the start of the trace
---@field duration number
---@field rate number requests a second

---@class cistern.Trace
---@field start number Unix time. A trace without dates starts on 1970-01-01
---@field dated boolean false if it has only times of day, or times from its start
---@field step number the usual seconds from one row to the next
---@field duration number
---@field requests number
---@field peak number the highest rate
---@field peak_offset number of the first span that has it
---@field spans cistern.TraceSpan[] in order, with no hole
---@field notes string[] what was assumed

---@alias cistern.trace.Note fun(format: string, ...: any)

local BLOCK = 256 * 1024
local MAX_BYTES = 32 * 1024 * 1024
local SAMPLE_LINES, SAMPLE_WIDTH = 200, 8192
local UNPACKERS =
  { ["^\31\139"] = "zcat -f", ["^BZh%d1AY"] = "bzcat", ["^\2537zXZ"] = "xzcat", ["^%(\181/\253"] = "zstdcat" }

local function first_lines(head)
  local lines = {}
  for line in head:gmatch "[^\r\n]+" do
    lines[#lines + 1] = line:find "%S" and line:sub(1, SAMPLE_WIDTH) or nil
    if #lines == SAMPLE_LINES then
      break
    end
  end
  return lines
end

local function later_lines(head)
  return #head > 2 * SAMPLE_WIDTH and first_lines(head:sub(-2 * SAMPLE_WIDTH):match "[\r\n].*" or "") or {}
end

local function whole_text(head, more)
  local blocks, size = { head }, #head
  for block in more do
    blocks[#blocks + 1], size = block, size + #block
    if size > MAX_BYTES then
      throw("larger than %d MB; export a coarser step", MAX_BYTES / 1024 / 1024)
    end
  end
  local text = table.concat(blocks)
  if text:find("\0", 1, true) then
    throw "line 1: this is not UTF-8 text (a workbook, or UTF-16?); save it as text in UTF-8"
  end
  return text
end

local function read_reply(text, options, note)
  local decoded, reply = pcall(json.decode, text)
  if not decoded then
    local at = tonumber(tostring(reply):match "character (%d+)") or 1
    local message = "line %d: this JSON is cut short, malformed or more than one reply (%s). "
      .. "If each line is a request, pass --format log"
    throw(message, select(2, text:sub(1, at - 1):gsub("\n", "")) + 1, tostring(reply))
  end
  if options.column and not reply.Datapoints then
    throw "this reply has no columns; choose among its series with --series"
  end
  return cloudwatch.read(reply, options, note)
    or prometheus.read(reply, note)
    or throw "line 1: this JSON is not from Prometheus's query_range, or CloudWatch's get-metric-data or -statistics"
end

-- `more` gives the file block by block, so that a log is never held whole.
local function read_blocks(more, options, note)
  local head = (more() or ""):gsub("^\239\187\191", "")
  for magic, command in pairs(UNPACKERS) do
    if head:find(magic) then
      throw("line 1: this file is compressed; run `%s FILE... | cistern simulate ... --trace -`", command)
    end
  end
  local sample = first_lines(head)
  local format = options.format
    or uniq.recognizes(sample) and "uniq"
    or access_log.recognizes(sample, later_lines(head)) and "log"
  if format == "log" or format == "uniq" then
    if options.per or options.values == "counter" then
      note "this format counts requests, so --per and --values were not applied"
    end
    options = tables.merge(options, { per = false, values = "counts" })
  end
  if format == "log" then
    return access_log.read(sample, head, more, options, note)
  end
  if options.step then
    note "--step is for access logs; this file keeps its own"
  end
  local is_json = not format and (head:find '^%s*{%s*["}]' or head:find "^%s*%[%s*[%[%]{]")
  local read = format == "uniq" and uniq.read or is_json and read_reply or sheet.read
  local reading = read(whole_text(head, more), options, note)
  return spans.of(series.combine(reading, options, note), reading, options, note)
end

-- Notes and messages quote the file, and go to a terminal.
local function read(more, options)
  local notes, said = {}, {}
  local result, message = exceptions.protect(read_blocks, more, options or {}, function(format, ...)
    local text = terminal.printable(format:format(...))
    notes[#notes + 1], said[text] = not said[text] and text or nil, true
  end)
  if not result then
    return nil, terminal.printable(message)
  end
  result.notes = notes
  return result
end

---A message names the cause, and the line or the time.
---@param text string
---@param options? cistern.TraceOptions
---@return cistern.Trace? trace
---@return string? message
function trace.parse(text, options)
  local at = 0
  return read(function()
    at = at + BLOCK
    return at - BLOCK < #text and text:sub(at - BLOCK + 1, at) or nil
  end, options)
end

---@param path string or "-" for standard input
---@param options? cistern.TraceOptions
---@return cistern.Trace? trace
---@return string? message
function trace.read(path, options)
  ---@type file*?, string?
  local file, message = io.stdin, nil
  if path ~= "-" then
    file, message = io.open(path, "rb")
  end
  if not file then
    return nil, "cannot read the trace " .. message
  end
  local result, failure = read(function()
    local block, cause = file:read(BLOCK)
    return block or cause and throw("%s", cause) or nil
  end, options)
  if path ~= "-" then
    file:close()
  end
  return result, failure and ("%s: %s"):format(path, failure)
end

---Multiplies the traffic, in place.
---@param self cistern.Trace
---@param factor number
function trace.scale(self, factor)
  for _, span in ipairs(self.spans) do
    span.rate = span.rate * factor
  end
  self.requests, self.peak = self.requests * factor, self.peak * factor
end

return trace
