-- What pgmoon's users see of an object besides its methods: its class, `config`, `sock` and `sock_type`.
local expect = require "cistern.base.expect"
local loops = require "cistern.loops"
local tables = require "cistern.base.tables"

local ngx = rawget(_G, "ngx")

local DEFAULTS =
  { application_name = "pgmoon", user = "postgres", host = "127.0.0.1", port = "5432", ssl = false }

local class = {}

---An application may change these, as it may pgmoon's.
class.default_config = tables.copy(DEFAULTS)

local function look_up(config, name)
  local sources = getmetatable(config)
  local value = sources.given[name]
  if value == nil then
    return sources.object.default_config[name]
  end
  return value
end

---A setting of an object's `config`, unless it is there only as pgmoon's own default.
---@param config table
---@param name string
---@return any
function class.asked_for(config, name)
  local value = config[name]
  local is_default = value == DEFAULTS[name] and rawget(config, name) == nil
  return not (is_default and getmetatable(config).given[name] == nil) and value or nil
end

---@param milliseconds? number|string
---@return number? seconds unless there is no bound
function class.seconds(milliseconds)
  local seconds = (milliseconds or 0) / 1000
  return seconds > 0 and seconds or nil
end

---@class cistern.pgmoon.Socket
---@field private pg cistern.pgmoon.Postgres
local Socket = {}
Socket.__index = Socket

---Every `connect` begins a clean session, which has nothing that was set on an earlier one.
---@return 0
function Socket.getreusedtimes()
  return 0
end

---@param milliseconds? number
function Socket:settimeout(milliseconds)
  self.pg:settimeout(milliseconds)
end

---As for a cosocket, nil or 0 is the default. A statement's one timeout is that for reading.
---@param connect? number milliseconds, for the wait for a connection
---@param read? number
function Socket:settimeouts(connect, _, read)
  self.pg:settimeout(read ~= 0 and read or nil)
  self.pg.acquire_timeout = class.seconds(connect)
end

---@return 1|true ok
function Socket:setkeepalive()
  return self.pg:keepalive()
end

---@return 1|true ok
function Socket:close()
  return self.pg:disconnect()
end

local function socket_type(config)
  local has_cosockets = loops.in_nginx and ngx.get_phase() ~= "init"
  if config.socket_path then
    return has_cosockets and "nginx" or "luaposix"
  end
  return config.socket_type or has_cosockets and "nginx" or "luasocket"
end

local function initialise(self, config)
  config = config or {}
  expect(config, "table", "the configuration")
  self.config = setmetatable({}, { __index = look_up, given = config, object = self })
  self.state, self.convert_null, self.busy = {}, self.config.convert_null, false
  self.sock, self.sock_type = setmetatable({ pg = self }, Socket), socket_type(self.config)
end

---A table that makes objects when it is called, and that a MoonScript class can extend.
---@param name string
---@param methods table
---@return table
function class.new(name, methods)
  local made = { __base = methods, __name = name, __init = initialise }
  methods.__class = made
  return setmetatable(made, {
    __index = methods,
    __call = function(_, config)
      local self = setmetatable({}, methods)
      made.__init(self, config)
      return self
    end,
  })
end

return class
