local exceptions = require "cistern.base.exceptions"
local files = require "cistern.base.files"
local process = require "spec.support.process"
local recording = require "cistern.recording"
local recordings = require "spec.support.recordings"

local START = recordings.START

local function steady(fields, kind)
  fields.seconds = fields.seconds or 10
  fields.second = fields.second
    or function()
      return { kinds = { browse = kind or { arrivals = 100, hold = 0.01 } } }
    end
  return recordings.write(fields)
end

local function read(paths, options)
  local source = recording.open(type(paths) == "string" and { paths } or paths, options)
  local seconds, events, arrivals = {}, {}, 0
  source:read {
    second = function(second)
      seconds[#seconds + 1] = second
      arrivals = arrivals + (second.kinds.browse and second.kinds.browse.arrivals or 0)
    end,
    event = function(event)
      events[#events + 1] = event.type
    end,
  }
  return { seconds = seconds, events = events, arrivals = arrivals, notes = source.notes }
end

local function refusal(...)
  return (select(2, exceptions.protect(read, ...)))
end

local function edit(path, change)
  assert(files.write(path, (change(assert(files.read(path))))))
end

describe("reading a recording", function()
  it("gives a second of some processes alone, and stops when its visitor has had enough", function()
    local folder = steady { process = "00000000000000aa" }
    steady({ folder = folder }, { arrivals = 7 })
    local seen = {}
    recording.open({ folder }):read {
      second = function(second, among)
        seen[#seen + 1] = { second.processes, among({ ["00000000000000aa"] = true }).kinds.browse.arrivals }
        return #seen == 2
      end,
    }
    assert.same({ { 2, 100 }, { 2, 100 } }, seen)
  end)

  it("gives each field back, within the format's precision", function()
    -- stylua: ignore
    local written = {
      arrivals = 126000, released = 100000, hold = 0.02, variation = 0.5, least_hold = 0.004, busy_seconds = 9,
      outside = 1 / 3, busy = 8, waiting = 70, wait = 0.3, longest_wait = 1, timeouts = 20, rejected = 6, errors = 3,
      query_timeouts = 2, keyed = 2 / 3, hot = 1 / 3, hot_keys = 2.5, company = 3, company_deviation = 2,
      correlation = 0.75,
    }
    -- stylua: ignore
    local expected = {
      arrivals = 126000, released = 100000, hold_seconds = 2000, hold_squares = 50, least_hold = 0.004,
      service_seconds = 1333, busy_seconds = 9, busy = 8, waiting = 70, wait_seconds = 30000, longest_wait = 1,
      timeouts = 20, rejected = 6, errors = 3, query_timeouts = 2, keyed = 84000, hot = 42000, hot_keys = 2.5,
      company = 300000, company_squares = 1300000, company_holds = 7500,
    }
    for name, value in pairs(read((steady({}, written))).seconds[1].kinds.browse) do
      assert.near(expected[name], value, value * 0.023, name)
    end
  end)

  it("adds up processes from many folders, and counts a copy once", function()
    local hosts = process.directory "hosts [a]*"
    local first = steady {}
    local second = steady({ start = START + 5 }, { arrivals = 10, hold = 0.002 })
    process.check { "cp", "-r", first, second, hosts }
    local night = read { hosts, first .. "/" }
    assert.same({ 15, 1100, {} }, { #night.seconds, night.arrivals, night.notes })
    assert.same(
      { 1, 2, 1 },
      { night.seconds[5].processes, night.seconds[6].processes, night.seconds[11].processes }
    )
    assert.near(0.002, night.seconds[6].kinds.browse.least_hold, 0.0001)
  end)

  it("tells a process's start, settings and decision once, over its parts", function()
    local events = { { type = "decision", at = 0, options = { max = "4" } } }
    local folder = steady { process = "a", killed = true, events = events }
    steady { folder = folder, process = "a", part = 2, start = START + 10, events = events }
    assert.same({ "start", "settings", "decision", "kind", "kind", "end" }, read(folder).events)
  end)

  it("spreads a line that was written late over the seconds that it covers", function()
    local night = read((steady {
      second = function(t)
        return t == 0 and { late = 3, kinds = { browse = { arrivals = 400, hold = 0.01 } } } or nil
      end,
    }))
    assert.same({ 4, 400, 100 }, { #night.seconds, night.arrivals, night.seconds[4].kinds.browse.arrivals })
  end)

  it("keeps to a period, with the settings that were made before it", function()
    local events = { { type = "down", at = 1 }, { type = "up", at = 4 }, { type = "down", at = 8 } }
    local night = read(steady { events = events }, { from = START + 3, to = START + 6 })
    assert.same({ 300, { "start", "settings", "kind", "up" } }, { night.arrivals, night.events })
  end)

  it("reads a file that is cut anywhere up to there, with a note", function()
    local folder, path = steady { killed = true }
    local whole = assert(files.read(path))
    for length = whole:find "\n", #whole do
      local text = whole:sub(1, length)
      assert(files.write(path, text))
      local night = read(folder)
      assert.equal(select(2, text:gsub("\n[^{\n]+%f[\n]", "")) * 100, night.arrivals)
      assert.equal(text:sub(-1) == "\n" and 0 or 1, #night.notes)
    end
  end)

  for _, junk in ipairs {
    "\0\0\0\0",
    "zzzzzzzzzzzzzzzzzzzz#",
    "$ $$",
    '{"type":"kind","time":1}',
    "{",
    "ab\200",
  } do
    it(("stops at the damaged line %q, and reads the other files"):format(junk), function()
      local folder, path = steady { killed = true }
      steady { folder = folder }
      edit(path, function(text)
        return text .. junk .. "\n" .. text:match "[^\n]*\n$"
      end)
      local night = read(folder)
      assert.equal(2000, night.arrivals)
      assert.same({ path .. ": line 14 is damaged, so it was read up to there" }, night.notes)
    end)
  end

  it("reads a file that Windows has saved", function()
    local folder, path = steady {}
    edit(path, function(text)
      return "\239\187\191" .. text:gsub("\n", "\r\n") .. "\r\n"
    end)
    assert.same({ 1000, {} }, { read(folder).arrivals, read(folder).notes })
  end)

  it("refuses a newer version by name", function()
    local folder = steady {}
    local _, path = steady { folder = folder, version = 2 }
    assert.equal(path .. " is a recording of version 2, and this release reads version 1", refusal(folder))
  end)

  it("says what is wrong with a folder that has none", function()
    local folder = process.directory "empty"
    assert.matches("there is no recording in .* `record` names a folder", refusal(folder))
    assert.matches("cannot read the recording .*/none: No such file", refusal(folder .. "/none"))
    assert.matches("notes.txt is not a recording", refusal(process.file("notes.txt", "hello\n")))
    assert.matches("a.cistern is empty", refusal(process.file("a.cistern", "")))
    assert.matches("a.cistern.gz needs gunzip", refusal(process.file("a.cistern.gz", "\031\139\008")))
    assert.equal("the recording's path is empty", refusal "")
  end)

  it("goes on without a file that is deleted meanwhile", function()
    local folder, oldest = steady {}
    steady { folder = folder, start = START + 10 }
    process.check { "ln", "-s", "nowhere", folder .. "/listed.cistern" }
    local source, seconds = recording.open { folder }, 0
    assert(os.remove(oldest))
    source:read {
      second = function()
        seconds = seconds + 1
      end,
    }
    local gone = " is no longer there, and was left out"
    assert.same({ 10, { folder .. "/listed.cistern" .. gone, oldest .. gone } }, { seconds, source.notes })
  end)

  it("wants to be told which of several pools", function()
    local folder = steady { pool = "shop" }
    steady { folder = folder, pool = "reports", seconds = 3 }
    assert.matches("several pools ('reports', 'shop'); choose one with --pool", refusal(folder), 1, true)
    assert.matches("no pool named 'shp'", refusal(folder, { pool = "shp" }))
    assert.equal(300, read(folder, { pool = "reports" }).arrivals)
  end)
end)
