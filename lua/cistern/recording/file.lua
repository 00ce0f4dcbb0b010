-- One file of a recording, read a second at a time.

local exceptions = require "cistern.base.exceptions"
local files = require "cistern.base.files"
local json = require "cistern.output.json"
local packed = require "cistern.recording.packed"
local schema = require "cistern.base.schema"

local throw, try = exceptions.throw, exceptions.try

local file = {}

local FORMAT, VERSION = "cistern-recording", 1
local LONGEST_HEADER = 4096
local LONGEST_LINE = 86400 -- seconds that one may cover
local LAST_TIME = 2 ^ 33
local CUT = ": %s, so it was read up to there"
local NO_SUCH_FILE = 2 -- errno
local GONE, FOREIGN = "is no longer there", "is not a recording"

---@class cistern.recording.Header
---@field path string
---@field size integer
---@field pool string
---@field process string
---@field part number
---@field host string
---@field pid? number
---@field time number

---A line of JSON. docs/recording.md lists the fields of each type.
---@class cistern.recording.Event
---@field type string
---@field time number
---@field process string
---@field host string
---@field pid? number
---@field earlier? boolean it precedes the period that was asked for, and may still have been in force
---@field [string] any

local TEXTS = { "name", "file", "hash", "reason", "window", "source", "action", "cause", "message", "kind" }
local NUMBERS = { "id", "from_min", "from_max", "min", "max", "duration", "count", "down_for" }
local NEEDS = { kind = { "id", "name" }, settings = { "options" }, action = { "action" } }

local function is_map_of(map, is_value)
  if type(map) ~= "table" then
    return false
  end
  for key, value in pairs(map) do
    if type(key) ~= "string" or not is_value(value) then
      return false
    end
  end
  return true
end

local function is_options(map)
  return is_map_of(map, function(value)
    return type(value) == "string"
  end)
end

local function decode_object(line)
  local is_json, object = pcall(json.decode, line)
  return is_json and type(object) == "table" and schema.is_within(object.time, 0, LAST_TIME) and object or nil
end

local function decode_event(line)
  local event = decode_object(line)
  local is_sound = event and type(event.type) == "string"
  if not event or not is_sound then
    return nil
  end
  for _, name in ipairs(TEXTS) do
    is_sound = is_sound and type(event[name] or "") == "string"
  end
  for _, name in ipairs(NUMBERS) do
    is_sound = is_sound and schema.is_within(event[name] or 0, 0, 2 ^ 63)
  end
  for _, name in ipairs(NEEDS[event.type] or {}) do
    is_sound = is_sound and event[name]
  end
  return is_sound and is_options(event.options or {}) and is_map_of(event.clients or {}, is_options) and event
    or nil
end

-- Nil if it is gone, as the oldest are whenever a folder that is being written to reaches its bound.
local function open(path)
  local stream, message, code = io.open(path, "rb")
  if not stream and code ~= NO_SUCH_FILE then
    throw("cannot read the recording %s", message)
  end
  return stream
end

---Throws for a recording of another version.
---@param path string
---@return cistern.recording.Header? header
---@return string? problem why there is none
function file.header(path)
  local stream = open(path)
  if not stream then
    return nil, GONE
  end
  local size = stream:seek "end"
  if not stream:seek "set" then
    stream:close()
    return nil, "is a pipe, which cannot be read twice"
  end
  local text, failure = files.read(path, LONGEST_HEADER, nil, stream)
  stream:close()
  local start = try(text, failure)
  local is_json, header = pcall(json.decode, start:match("^[\239\187\191]*({[^\n]*)\n"))
  if not is_json or header.format ~= FORMAT then
    return nil, size == 0 and "is empty" or start:find "^\031\139" and "needs gunzip" or FOREIGN
  elseif header.version ~= VERSION then
    local version = header.version and json.scalar(header.version) or "unknown"
    throw("%s is a recording of version %s, and this release reads version %d", path, version, VERSION)
  end
  header.path, header.size = path, size
  local has_names = type(header.pool) == "string" and type(header.process) == "string"
  local has_numbers = schema.is_within(header.part, 1, 2 ^ 53) and schema.is_within(header.time, 0, LAST_TIME)
  return has_names and has_numbers and type(header.host) == "string" and header or nil, FOREIGN
end

---Stands at the next second of a file.
---@class cistern.recording.Cursor
---@field header cistern.recording.Header
---@field time? integer of that second; nil at the file's end
---@field events cistern.recording.Event[] those that were written before it
---@field problem? string why the file ended early, to follow its path
---@field private stream? file*
---@field private line_number integer
---@field private names table<integer, string>
---@field private numbers integer[]
---@field private count integer
---@field private ends integer when the decoded line does
local Cursor = {}
Cursor.__index = Cursor

---@private
function Cursor:take_event(line)
  local event = decode_event(line)
  if event then
    event.process, event.host, event.pid = self.header.process, self.header.host, self.header.pid
    self.events[#self.events + 1] = event
    if event.type == "kind" then
      self.names[event.id] = event.name
    end
  end
  return event
end

---@private
function Cursor:take_second(line)
  local count = packed.decode(line, self.numbers)
  if not count or not packed.is_sound(self.numbers, count, self.names) then
    return false
  end
  local time, length = packed.span(self.numbers)
  if time >= self.ends and time < LAST_TIME and length <= LONGEST_LINE then
    self.time, self.ends, self.count = time, time + length, count
  end
  return self.time
end

---Moves on by a second, and closes the file at its end.
function Cursor:advance()
  self.events = self.events[1] and {} or self.events
  self.time = self.time and self.time + 1 < self.ends and self.time + 1 or nil
  while not self.time and not self.problem do
    local text, failure = self.stream:read("*L")
    self.line_number = self.line_number + 1
    if not text then
      self.problem = failure and CUT:format(failure)
      break
    end
    local line = text:byte(-1) == 10 and text:sub(1, text:byte(-2) == 13 and -3 or -2)
    if not line then
      self.problem = CUT:format(("its last line (%d) is cut short"):format(self.line_number))
    elseif line ~= "" and not (line:byte() == 123 and self.take_event or self.take_second)(self, line) then
      self.problem = CUT:format(("line %d is damaged"):format(self.line_number))
    end
  end
  if not self.time then
    self:close()
  end
end

function Cursor:close()
  if io.type(self.stream) == "file" then
    self.stream:close()
  end
end

---@param second cistern.recording.Second the one that the cursor stands at
function Cursor:add_to(second)
  packed.add(second, self.numbers, self.count, self.names, self.header.process)
end

---@param header cistern.recording.Header
---@return cistern.recording.Cursor cursor at the first second
function file.open(header)
  local stream = open(header.path)
  local _ = stream and stream:read("*l")
  local fields =
    { header = header, stream = stream, line_number = 1, events = {}, names = {}, numbers = {}, ends = 0 }
  local cursor = setmetatable(fields, Cursor)
  cursor.problem = not stream and (" %s, and was left out"):format(GONE) or nil
  cursor:advance()
  return cursor
end

return file
