-- Reads back what a real pool has recorded.

local assert = require "luassert"
local process = require "spec.support.process"
local recording = require "cistern.recording"

local kit = {}

--- The whole recording: its `seconds`, its `events` by type, and the sums of each of its `kinds`. It must be sound.
function kit.read(folder)
  local source = recording.open { folder }
  local found = { seconds = {}, kinds = {} }
  found.events = setmetatable({}, {
    __index = function(events, name)
      events[name] = {}
      return events[name]
    end,
  })
  source:read {
    second = function(second)
      table.insert(found.seconds, second)
      for name, kind in pairs(second.kinds) do
        found.kinds[name] = found.kinds[name] or {}
        for field, value in pairs(kind) do
          found.kinds[name][field] = (found.kinds[name][field] or 0) + value
        end
      end
    end,
    event = function(event)
      table.insert(found.events[event.type], event)
    end,
  }
  assert.same({}, source.notes)
  return found
end

--- The sum of one field over a table of kinds or a list of seconds.
function kit.total(items, field)
  local sum = 0
  for _, item in pairs(items) do
    sum = sum + item[field]
  end
  return sum
end

--- One field of each event, in order.
function kit.each(events, field)
  local values = {}
  for index, event in ipairs(events) do
    values[index] = event[field] or false
  end
  return values
end

--- The text of all the files, or "" if there are none yet.
function kit.text(folder)
  return process.run { "sh", "-c", 'cat "$0"/*.cistern', folder }.output
end

return kit
