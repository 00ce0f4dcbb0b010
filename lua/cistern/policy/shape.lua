-- Every field that a sample can have.
local base = require "cistern.base.host"
local host = require "cistern.policy.host"

---A record has `fields`, each a shape or one of "count", "number", "share", "flag" and "text". A map by name or a
---list has `each`. `params` has neither.
---@class cistern.Shape
---@field path string
---@field fields? table<string, cistern.Shape|string>
---@field optional? table<string, true> the plain fields that may be nil
---@field each? cistern.Shape
---@field is_list? boolean

local shape = {} ---@type table<string, cistern.Shape>

local function record(path, by_type, parts)
  local fields, optional = parts or {}, {}
  for field_type, names in pairs(by_type) do
    for name, mark in names:gmatch "([%w_]+)(%??)" do
      fields[name], optional[name] = field_type, mark == "?" or nil
    end
  end
  return { path = path, fields = fields, optional = optional }
end

shape.client = record("s.clients[NAME]", {
  count = "busy waiting timeouts rejected violations",
  number = "throughput wait_mean hold_mean",
})

shape.kind = record("s.kinds[NAME]", {
  count = "busy waiting timeouts rejected",
  number = "arrival_rate throughput concurrency hold_mean wait_p99",
  flag = "mixed",
})

shape.key =
  record("s.keys[N]", { count = "busy waiting refused", number = "throughput hold_mean", text = "key" })

shape.blocker = record("s.locks.blockers[N]", {
  count = "pid? blocked blocked_ours",
  number = "blocking_for age? idle_for?",
  flag = "ours",
  text = "lock mode relation? application? user? state? statement?",
})

shape.locks = record("s.locks", { count = "waiting", number = "time longest" }, {
  blockers = { path = "s.locks.blockers", each = shape.blocker, is_list = true },
})

shape.workers = record("s.workers", {
  count = "min max limit threads active idle queued rejected failed",
  number = "oldest_wait throughput run_mean wait_p99",
  share = "utilization",
})

shape.fleet = record("s.fleet", { count = "members total share" })

local rule = record("s.configured.clients[NAME]", {
  count = "max? max_waiting? reserve? priority?",
  number = "acquire_timeout? max_hold? log_interval?",
  flag = "deny? shared? log?",
  text = "on_violation?",
})

shape.configured = record("s.configured", {}, {
  clients = { path = "s.configured.clients", each = rule },
  replicas = {
    path = "s.configured.replicas",
    each = record("s.configured.replicas[N]", { count = "min? max?" }),
    is_list = true,
  },
  budget = record("s.configured.budget", { count = "total" }),
  workers = record("s.configured.workers", { count = "min max" }),
})
for name, option in pairs(host.pool_options()) do
  if option.policy_sees and not name:find(".", 1, true) then
    shape.configured.fields[name] = "number"
  end
end

shape.params = { path = "s.params" }

local COUNTS =
  "min max limit max_waiting total idle busy connecting waiting delayed timeouts rejected errors opened connect_errors"
local NUMBERS =
  "interval oldest_wait arrival_rate throughput concurrency hold_mean hold_p50 wait_p50 wait_p99 connect_time"
local FLAGS = "down paused overridden"

shape.replica = record("s.replicas[N]", {
  count = COUNTS .. " resent",
  number = NUMBERS .. " lag",
  share = "utilization",
  flag = FLAGS,
  text = "name state",
})

shape.sample = record("s", {
  count = COUNTS .. " server? peers?",
  number = NUMBERS .. " time",
  share = "utilization",
  flag = FLAGS .. " failed",
}, {
  replicas = { path = "s.replicas", each = shape.replica, is_list = true },
  params = shape.params,
  configured = shape.configured,
  clients = { path = "s.clients", each = shape.client },
  kinds = { path = "s.kinds", each = shape.kind },
  keys = { path = "s.keys", each = shape.key, is_list = true },
  locks = shape.locks,
  workers = shape.workers,
  fleet = shape.fleet,
})

---Why no sample has this key in a table of this shape, or nothing if one can.
---@param of cistern.Shape
---@param key any
---@return string? problem
local function misread(of, key)
  local name = type(key) == "string" and "." .. key or ("[%s]"):format(tostring(key))
  if of.fields and not of.fields[key] then
    local names = {}
    for field in pairs(of.fields) do
      names[#names + 1] = field
    end
    table.sort(names)
    local twin = of == shape.client and shape.kind or of == shape.kind and shape.client
    local advice = twin and twin.fields[key] and (" %s has it."):format(twin.path) or ""
    return ('no sample has %s%s; did you mean "%s"?%s'):format(
      of.path,
      name,
      base.nearest(tostring(key), names),
      advice
    )
  elseif of.is_list and type(key) == "string" then
    return ("no sample has %s%s: it is a list, so go through it with ipairs"):format(of.path, name)
  elseif of.each and not of.is_list and type(key) == "number" then
    return ("no sample has %s%s: it is by name, so go through it with pairs"):format(of.path, name)
  end
end

return { of = shape, misread = misread }
