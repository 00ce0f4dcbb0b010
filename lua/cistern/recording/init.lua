-- Reads what `record` wrote: the files of any number of processes and hosts, as one stream of seconds and events.

local exceptions = require "cistern.base.exceptions"
local file = require "cistern.recording.file"
local json = require "cistern.output.json"
local packed = require "cistern.recording.packed"
local simulator = require "cistern.simulator"
local tables = require "cistern.base.tables"

local throw, try = exceptions.throw, exceptions.try

local recording = {}

local DEEPEST = 8 -- folders
local MOST_ENTRIES = 100000
local MOST_NOTES = 10
local STAYS_IN_FORCE = { settings = true, policy = true, decision = true, kind = true, start = true }
local REPEATED = { settings = true, policy = true, decision = true }

---@class cistern.recording.Options
---@field pool? string by default the only one
---@field from? number Unix time
---@field to? number

---The second that is being visited, of only some processes, by their ids.
---@alias cistern.recording.Among fun(processes: table<string, any>): cistern.recording.Second

---@class cistern.recording.Visitor
---@field second? fun(second: cistern.recording.Second, among: cistern.recording.Among): boolean? not called for one that no process recorded. `true` ends the reading
---@field event? fun(event: cistern.recording.Event)

---@class cistern.recording.Source
---@field paths string[]
---@field pool? string nil if there are several, and none was chosen
---@field pools string[] all that were found
---@field notes string[] on what could not be read. They are complete after a read
---@field going_on table<string, true> after a read, the processes that recorded more after the period
---@field package options cistern.recording.Options
---@field package headers cistern.recording.Header[]
---@field private noted table<string, true>
---@field private problems integer
local Source = {}
Source.__index = Source

local function find_files(path, depth, found)
  for _, entry in ipairs(try(simulator.list_folder(path))) do
    found.entries = found.entries + 1
    if found.entries > MOST_ENTRIES then
      throw("%s has over %d files; name the folder that `record` writes to", path, MOST_ENTRIES)
    elseif entry:sub(-1) ~= "/" then
      found.paths[#found.paths + 1] = entry:find("%.cistern[^/]*$") and entry or nil
    elseif depth < DEEPEST and not entry:find("/lost%+found/$") then
      find_files(entry:sub(1, -2), depth + 1, found)
    end
  end
end

---@private
function Source:note(path, problem)
  if not self.noted[path] then
    self.noted[path], self.problems = true, self.problems + 1
    self.notes[math.min(self.problems, MOST_NOTES + 1)] = self.problems <= MOST_NOTES and path .. problem
      or ("%d more files could not be read to their end"):format(self.problems - MOST_NOTES)
  end
end

-- A file that was copied twice counts once, by its longer copy.
---@package
function Source:find_headers()
  local headers = {}
  local found = { entries = 0, paths = {} }
  for _, path in ipairs(self.paths) do
    if path == "" then
      throw "the recording's path is empty"
    end
    local stream, message = io.open(path .. "/.")
    if stream then
      stream:close()
      find_files(path:match("^(.-)/*$"), 1, found)
    elseif message and message:find("Not a directory") then
      table.insert(found.paths, path)
    else
      throw("cannot read the recording %s%s", path, tostring(message):sub(#path + 3))
    end
  end
  for _, path in ipairs(found.paths) do
    local header, problem = file.header(path)
    local key = header and ("%s %020.0f"):format(header.process, header.part) or ""
    if not header then
      self:note(path, (" %s, and was left out"):format(problem))
    elseif not headers[key] or header.size > headers[key].size then
      headers[key] = header
    end
  end
  return tables.values(headers)
end

---Throws if there is no recording, or one of a version that this release cannot read.
---@param paths string[] folders or files
---@param options? cistern.recording.Options
---@return cistern.recording.Source
function recording.open(paths, options)
  options = options or {}
  local self = setmetatable(
    { paths = paths, options = options, going_on = {}, notes = {}, noted = {}, problems = 0 },
    Source
  )
  local pools = {}
  self.headers = self:find_headers()
  for _, header in ipairs(self.headers) do
    pools[header.pool] = true
  end
  self.pools = tables.keys(pools)
  self.pool = options.pool or not self.pools[2] and self.pools[1] or nil
  if not self.pools[1] then
    local why = self.notes[1]
      or "a pool writes one, in files named *.cistern, when its option `record` names a folder"
    throw("there is no recording in %s: %s", table.concat(paths, " or "), why)
  elseif self.pool and not pools[self.pool] then
    throw("the recording has no pool named '%s', only '%s'", self.pool, table.concat(self.pools, "', '"))
  end
  return self
end

---The pool's files, each with the time of its first second, the earliest last.
---@private
function Source:waiting_files()
  local waiting = {}
  for order, header in ipairs(self.headers) do
    if header.pool == self.pool then
      local cursor = file.open(header)
      cursor:close()
      waiting[#waiting + 1] =
        { header = header, time = cursor.time or math.floor(header.time), order = order }
    end
  end
  table.sort(waiting, function(a, b)
    return a.time > b.time or (a.time == b.time and a.order > b.order)
  end)
  return waiting
end

local function is_repeat(seen, event)
  local key = event.process .. event.type
  local before = seen[key]
  seen[key] = json.document(tables.merge(event, { time = 0 }))
  return before == seen[key]
end

-- Returns a function that passes events on, if they are news and bear on the period.
local function event_filter(visit, from, to)
  local seen = {}
  return function(events)
    for _, event in ipairs(visit and events or {}) do
      event.earlier = event.time < from or nil
      local matters = event.time < to and (not event.earlier or STAYS_IN_FORCE[event.type])
      if matters and not (REPEATED[event.type] and is_repeat(seen, event)) then
        visit(event)
      end
    end
  end
end

local function open_file(header, pass_on)
  if header.part == 1 then
    pass_on { tables.merge(tables.pick(header, { "time", "process", "host", "pid" }), { type = "start" }) }
  end
  return file.open(header)
end

---Goes through the recording once, in the order of time, in memory that does not grow with its length. A second's
---events come before it. Throws if there are several pools and none was chosen.
---@param visitor cistern.recording.Visitor
function Source:read(visitor)
  if not self.pool then
    throw("the recording has several pools ('%s'); choose one with --pool", table.concat(self.pools, "', '"))
  end
  local from, to = self.options.from or -math.huge, self.options.to or math.huge
  local waiting, cursors, pass_on = self:waiting_files(), {}, event_filter(visitor.event, from, to)
  local time = waiting[#waiting].time
  local function among(processes)
    local second = packed.new_second(time)
    for _, cursor in ipairs(cursors) do
      if cursor.time == time and (not processes or processes[cursor.header.process]) then
        cursor:add_to(second)
      end
    end
    return second
  end
  while time < to do
    while waiting[1] and waiting[#waiting].time <= time do
      cursors[#cursors + 1] = open_file(table.remove(waiting).header, pass_on)
    end
    for _, cursor in ipairs(cursors) do
      if cursor.time == time then
        pass_on(cursor.events)
      end
    end
    local second = visitor.second and time >= from and among()
    if second and second.processes > 0 and visitor.second(second, among) == true then
      to = time
    end
    local going, next_time = {}, waiting[1] and waiting[#waiting].time or math.huge
    for _, cursor in ipairs(cursors) do
      if cursor.time == time then
        cursor:advance()
      end
      if cursor.time then
        going[#going + 1], next_time = cursor, math.min(next_time, cursor.time)
      else
        pass_on(cursor.events)
        if cursor.problem then
          self:note(cursor.header.path, cursor.problem)
        end
      end
    end
    cursors, time = going, next_time
  end
  for _, cursor in ipairs(cursors) do
    pass_on(cursor.events)
    cursor:close()
  end
  self.going_on = {}
  for _, unread in ipairs { cursors, waiting } do
    for _, part in ipairs(unread) do
      self.going_on[part.header.process] = true
    end
  end
end

return recording
