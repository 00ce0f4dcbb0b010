-- The model of the database: how long a request takes while n of them run, and the file that holds one.

local exceptions = require "cistern.base.exceptions"
local figures = require "cistern.output.figures"
local files = require "cistern.base.files"
local json = require "cistern.output.json"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local throw, try = exceptions.throw, exceptions.try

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

model.UNBOUNDED = 1e6 -- a capacity that no run can fill

---@type cistern.Model
model.DEFAULT =
  { service_time = 0.01, capacity = 48, contention = 0.01, variation = 0.5, connect_time = 0.02 }

---The fields that a curve stands in for.
model.FORMULA = { "service_time", "capacity", "contention" }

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

---A copy with those fields of `changes` that a model has. One of the formula's puts it in the place of a curve.
---@param self cistern.Model
---@param changes table
---@return cistern.Model
function model.changed(self, changes)
  local result = tables.copy(self)
  if self.curve and next(tables.pick(changes, model.FORMULA)) then
    result.curve, result.service_time = nil, model.hold(self, 1)
    result.capacity, result.contention = model.parallelism(self), model.DEFAULT.contention
  end
  for name in pairs(model.DEFAULT) do
    result[name] = changes[name] or result[name]
  end
  result.max_connections = changes.max_connections or self.max_connections
  return result
end

---Its best throughput, as a multiple of one connection's.
---@param self cistern.Model
---@return number
function model.parallelism(self)
  local best = self.capacity or 0
  for _, point in ipairs(self.curve or {}) do
    best = math.max(best, point.throughput * model.hold(self, 1))
  end
  return best
end

---@param self cistern.Model
---@return string
function model.describe(self)
  local shape
  if self.curve then
    local last = self.curve[#self.curve].connections
    shape = ("measured up to %d connections, %s a request alone"):format(
      last,
      figures.duration(model.hold(self, 1))
    )
  elseif self.capacity >= model.UNBOUNDED then
    shape = ("%s a request, any number at once at full speed"):format(figures.duration(self.service_time))
  else
    shape = ("%s a request, %g at once at full speed, contention %g"):format(
      figures.duration(self.service_time),
      self.capacity,
      self.contention
    )
  end
  local room = self.max_connections and (", room for %d connections"):format(self.max_connections) or ""
  return ("%s, variation %.2g, %s to connect%s"):format(
    shape,
    self.variation,
    figures.duration(self.connect_time),
    room
  )
end

local function read_curve(points)
  local curve, previous = {}, 0
  for i, point in ipairs(type(points) == "table" and points or {}) do
    local connections = type(point) == "table" and point.connections or 0
    if not schema.is_within(connections, previous + 1, 1e6) or connections % 1 ~= 0 then
      throw("point %d of the curve needs a whole number of connections above %d", i, previous)
    elseif not schema.is_within(point.throughput, 1e-4, 1e8) then
      throw("point %d of the curve needs a throughput above zero", i)
    end
    previous = math.floor(connections)
    curve[i] = { connections = previous, throughput = point.throughput }
  end
  if #curve < 1 or #curve > 1000 then
    throw "the curve needs from 1 to 1000 points"
  end
  return curve
end

local function decode(text)
  local is_json, saved = pcall(json.decode, (text:gsub("^\239\187\191", "")))
  if type(saved) ~= "table" or saved.format ~= FORMAT then
    throw("not a model saved by `cistern tune`%s", is_json and "" or " (" .. saved .. ")")
  elseif saved.version ~= VERSION then
    local version = type(saved.version) == "userdata" and "null" or schema.show(saved.version)
    throw("this release reads version %d of the model format, not %s", VERSION, version)
  end
  local room = saved.max_connections
  return {
    variation = try(schema.number(0, 10)("variation", saved.variation)),
    connect_time = try(schema.number(0, 3600)("connect_time", saved.connect_time)),
    max_connections = room ~= nil and math.floor(try(schema.number(1, 1e6)("max_connections", room))) or nil,
    curve = read_curve(saved.curve),
  }
end

---Throws if the file is not a model.
---@param path string
---@return cistern.Model
function model.read(path)
  local result, failure = exceptions.protect(decode, try(files.read(path, MAX_BYTES, "the model")))
  return result or throw("%s: %s", path, failure)
end

---The text of a model file.
---@param self cistern.Model a measured one
---@return string
function model.encode(self)
  return json.document(tables.merge({ format = FORMAT, version = VERSION }, self))
end

return model
