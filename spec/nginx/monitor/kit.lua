-- A monitored nginx, and the ways in which the specs look at it and steer it.

local assert = require "luassert"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.kit"
local metrics = require "spec.support.metrics"

local monitored = setmetatable({ TOKEN = "open-sesame" }, { __index = kit })

monitored.AUTHORIZED = { Authorization = "Bearer " .. monitored.TOKEN }

local QUERY = [[
  local query = ngx.req.get_uri_args()
  local rows, _, code = cistern.get("shop"):with({ client = query.client }):query(query.sql or "select 1")
  ngx.print(rows and "ok" or code)
]]

local Server = {}

--- More options: pool (Lua for its fields), token (false for none), more_init. /query?client=&sql= runs a statement.
function monitored.start(options)
  options.init = ("assert(cistern.pool { name = 'shop', url = url, %s })\n"):format(options.pool or "")
    .. (options.token == false and "" or ("require('cistern.monitor').configure { token = %q }\n"):format(
      monitored.TOKEN
    ))
    .. (options.more_init or "")
  options.init_worker = "assert(cistern.start())"
  options.http = options.http or "lua_shared_dict cistern 4m;"
  options.server = "location /cistern/ { content_by_lua_block { require('cistern.monitor').serve() } }"
  options.locations = options.locations or {}
  options.locations["/query"] = QUERY
  local server = kit.start(options)
  for name, method in pairs(Server) do
    server[name] = method
  end
  if not options.cold then
    eventually(function()
      return server:get("/cistern/ready").status == 200
    end)
  end
  return server
end

function Server:metrics(query)
  return metrics.parse(self:text("/cistern/metrics" .. (query or "")))
end

--- The pool in the status, as the token shows it, and the whole status.
function Server:pool(query)
  local status = self:json("/cistern/status" .. (query or ""), { headers = monitored.AUTHORIZED })
  return status.pools[1], status
end

--- Waits until the pool has these figures, and returns it.
function Server:reach(wanted)
  return eventually(function()
    local pool = self:pool()
    for name, value in pairs(wanted) do
      assert.equal(value, pool[name], name)
    end
    return pool
  end)
end

function Server:act(action, form)
  local response =
    self:get("/cistern/" .. action, { method = "POST", headers = monitored.AUTHORIZED, body = form })
  return cjson.decode(response.body), response.status
end

return monitored
