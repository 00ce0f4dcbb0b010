-- The model of the database: how long a request takes while n of them run, and the file that holds one.

local cjson = require("cjson.safe").new()
local output = require "cistern.simulate.output"

local model = {}

---Either `curve`, or `service_time`, `capacity` and `contention`.
---@class cistern.Model
---@field service_time? number seconds for one request on an idle database
---@field capacity? number how many requests run at once at full speed
---@field contention? number the extra cost to all of each request past the capacity
---@field curve? {connections: integer, throughput: number}[] measured, in rising order of connections
---@field variation number of the work in a request: standard deviation over mean
---@field connect_time number
---@field max_connections? integer how many sessions the server has room for

local FORMAT, VERSION = "cistern-model", 1
local MAX_BYTES = 1024 * 1024

---@type cistern.Model
model.DEFAULT =
  { service_time = 0.01, capacity = 48, contention = 0.01, variation = 0.5, connect_time = 0.02 }

local function measured_hold(curve, n)
  local above = 1
  while curve[above + 1] and curve[above].connections < n do
    above = above + 1
  end
  local a, b = curve[math.max(above - 1, 1)], curve[above]
  local hold_a, hold_b = a.connections / a.throughput, b.connections / b.throughput
  local hold = a == b and hold_b
    or hold_a + (hold_b - hold_a) * (n - a.connections) / (b.connections - a.connections)
  -- Past the last measurement, throughput may go on falling but is never assumed to rise.
  return n > b.connections and math.max(hold, n / b.throughput) or hold
end

---The mean seconds that a request takes while `n` are running.
---@param self cistern.Model
---@param n integer
---@return number
function model.hold(self, n)
  if self.curve then
    return measured_hold(self.curve, n)
  end
  local excess = math.max(n - self.capacity, 0)
  return self.service_time * math.max(n / self.capacity, 1) * (1 + self.contention * excess)
end

---@param self cistern.Model
---@return string
function model.describe(self)
  local shape
  if self.curve then
    local last = self.curve[#self.curve].connections
    shape = ("measured up to %d connections, %s a request alone"):format(
      last,
      output.seconds(model.hold(self, 1))
    )
  else
    shape = ("%s a request, %g at once at full speed, contention %g"):format(
      output.seconds(self.service_time),
      self.capacity,
      self.contention
    )
  end
  local room = self.max_connections and (", room for %d connections"):format(self.max_connections) or ""
  return ("%s, variation %.2g, %s to connect%s"):format(
    shape,
    self.variation,
    output.seconds(self.connect_time),
    room
  )
end

local function within(value, low, high)
  return type(value) == "number" and value >= low and value <= high
end

local function read_curve(points)
  local curve, previous = {}, 0
  for i, point in ipairs(type(points) == "table" and points or {}) do
    if
      type(point) ~= "table"
      or not within(point.connections, previous + 1, 1e6)
      or point.connections % 1 ~= 0
    then
      return nil, ("point %d of the curve needs a whole number of connections above %d"):format(i, previous)
    elseif not within(point.throughput, 1e-4, 1e8) then
      return nil, ("point %d of the curve needs a throughput above zero"):format(i)
    end
    previous = math.floor(point.connections)
    curve[i] = { connections = previous, throughput = point.throughput }
  end
  if not within(#curve, 1, 1000) then
    return nil, "the curve needs from 1 to 1000 points"
  end
  return curve
end

local function decode(text)
  local saved, cause = cjson.decode((text:gsub("^\239\187\191", "")))
  if type(saved) ~= "table" or saved.format ~= FORMAT then
    return nil, "not a model saved by `cistern tune`" .. (cause and " (" .. cause .. ")" or "")
  elseif saved.version ~= VERSION then
    return nil,
      ("this release reads version %d of the model format, not %s"):format(
        VERSION,
        cjson.encode(saved.version)
      )
  end
  for _, field in ipairs { { "variation", 10 }, { "connect_time", 3600 } } do
    if not within(saved[field[1]], 0, field[2]) then
      return nil, ("%s must be a number from 0 to %d"):format(field[1], field[2])
    end
  end
  if saved.max_connections ~= nil and not within(saved.max_connections, 1, 1e6) then
    return nil, "max_connections must be a number from 1 to 1000000"
  end
  local curve, message = read_curve(saved.curve)
  return curve and {
    curve = curve,
    variation = saved.variation,
    connect_time = saved.connect_time,
    max_connections = saved.max_connections and math.floor(saved.max_connections),
  },
    message
end

---@param path string
---@return cistern.Model? model
---@return string? message
function model.read(path)
  local file, message = io.open(path, "rb")
  if not file then
    return nil, "cannot read the model " .. message
  end
  local text, failure = file:read(MAX_BYTES)
  file:close()
  local result
  if not failure then
    result, failure = decode(text or "")
  end
  return result, failure and ("%s: %s"):format(path, failure)
end

---The text of a model file.
---@param self cistern.Model a measured one
---@return string
function model.encode(self)
  local saved = { format = FORMAT, version = VERSION }
  for key, value in pairs(self) do
    saved[key] = value
  end
  return output.json(saved)
end

return model
