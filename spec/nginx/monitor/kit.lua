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

local HOLD = [[
  local query = ngx.req.get_uri_args()
  local conn = assert(cistern.get(query.pool or "shop"):with({ client = query.client }):acquire())
  assert(conn:query "begin")
  assert(conn:query "insert into notes values (1)")
  local deadline = ngx.now() + 60
  repeat ngx.sleep(0.01) until ngx.shared.cistern:get(query.key) or ngx.now() > deadline
  local committed, _, code = conn:query "commit"
  conn:release()
  ngx.print(committed and "ok" or code)
]]

local Server = {}

local function list_pools(names)
  return ("return { '%s' }"):format(table.concat(names, "', '"))
end

--- More options: pool (Lua for its fields), pools (their names), token (false for none), more_init.
--- /query?client=&sql= runs a statement.
function monitored.start(options)
  options.init = "for _, name in ipairs(dofile(ngx.config.prefix() .. 'pools.lua')) do\n"
    .. ("assert(cistern.pool { name = name, url = url, %s }) end\n"):format(options.pool or "")
    .. (options.token == false and "" or ("require('cistern.monitor').configure { token = %q }\n"):format(
      monitored.TOKEN
    ))
    .. (options.more_init or "")
  options.files = options.files or {}
  options.files["pools.lua"] = list_pools(options.pools or { "shop" })
  options.init_worker = options.init_worker or "assert(cistern.start())"
  options.http = options.http or "lua_shared_dict cistern 4m;"
  options.server = "location /cistern { content_by_lua_block { require('cistern.monitor').serve() } }"
  options.locations = options.locations or {}
  options.locations["/query"] = QUERY
  options.locations["/hold"], options.locations["/let_go"] =
    HOLD, "ngx.shared.cistern:set(ngx.var.arg_key, true)"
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

function Server:reload_with_pools(names)
  self.options.files["pools.lua"] = list_pools(names)
  self:reload()
end

--- Waits until the first pool, or the one that is named, lists a connection with these fields, and returns it.
function Server:row(wanted, name)
  return eventually(function()
    local first, status = self:pool()
    for _, pool in ipairs(status.pools) do
      for _, row in ipairs(pool.name == (name or first.name) and pool.connections or {}) do
        local matches = true
        for field, value in pairs(wanted) do
          matches = matches and row[field] == value
        end
        if matches then
          return row
        end
      end
    end
    return nil, cjson.encode(first.connections)
  end)
end

local holds = 0

--- Has a request leave a transaction open. Returns a function that lets it commit, and gives "ok" or the code.
function Server:hold(client, pool)
  holds = holds + 1
  local key, since = holds, kit.database:sql("select clock_timestamp()::text as now")[1].now
  -- Not by a rise in their number, since one that was killed may be ending meanwhile.
  local open = ("state = 'idle in transaction' and query like 'insert%%' and xact_start > '%s'"):format(since)
  local pending = self:send(("/hold?key=%d&client=%s&pool=%s"):format(key, client, pool or "shop"))
  kit.await_sessions(1, open)
  return function()
    self:text("/let_go?key=" .. key)
    return pending:response().body
  end
end

function Server:await_workers(count)
  eventually(function()
    assert.equal(count, #self:workers())
  end)
end

function Server:act(action, form)
  local response =
    self:get("/cistern/" .. action, { method = "POST", headers = monitored.AUTHORIZED, body = form })
  return cjson.decode(response.body), response.status
end

return monitored
