-- Runs a fault spec twice: with the pool in a plain script, and on LuaJIT also with the pool inside nginx.

local agent = require "spec.faults.agent"
local assert = require "luassert"
local busted = require "busted"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local unpack = table.unpack or unpack

local HANDLER = [[
  ngx.req.read_body()
  local cjson = require "cjson"
  local call = cjson.decode(ngx.req.get_body_data())
  ngx.print(cjson.encode(require("spec.faults.agent")[call[1] ](unpack(call, 2))))]]

local App = {}
App.__index = App

function App:run(...)
  if self.server then
    return self.server:json("/", { method = "POST", body = cjson.encode { ... }, timeout = 90 })
  end
  return agent[...](select(2, ...))
end

function App:open(options)
  self.opened = self:run("open", options)
end

function App:query(sql, view)
  return self:run("query", sql, view or {})
end

--- The value of a one-column query that must succeed.
function App:value(sql)
  local outcome = self:query(sql)
  return select(2, next(assert(outcome.result, outcome.message)[1]))
end

--- Calls a method of the pool that must succeed.
function App:call(...)
  local outcome = self:run("call", ...)
  return (assert(outcome.result, outcome.message))
end

function App:stats()
  return self:call "stats"
end

--- Waits until the statistics have these values; a function is a test of the value.
function App:reach(wanted)
  eventually(function()
    local stats = self:stats()
    for name, value in pairs(wanted) do
      local matches = stats[name] == value or type(value) == "function" and value(stats[name])
      assert(matches, ("%s is %s"):format(name, tostring(stats[name])))
    end
  end, { timeout = 40 })
end

--- Waits until `count` more queries have been run.
function App:await_queries(count)
  local target = self:stats().queries + count
  self:reach {
    queries = function(queries)
      return queries >= target
    end,
  }
end

--- Starts `count` callers. Returns a function that stops them, and gives their outcomes by code.
function App:load(count, sql, view)
  local stop = process.file("running", "")
  local call = { "load", count, sql, view or {}, stop }
  local pending = self.server
    and self.server:send("/", { method = "POST", body = cjson.encode(call), timeout = 90 })
  local join = pending and function()
    return cjson.decode(pending:response().body)
  end or agent.start_load(unpack(call, 2))
  self.stop_load = function()
    self.stop_load = nil
    os.remove(stop)
    local total = {}
    for _, tally in ipairs(join()) do
      for code, times in pairs(tally) do
        total[code] = (total[code] or 0) + times
      end
    end
    assert(next(total), "the load made no call")
    return total
  end
  return self.stop_load
end

-- Whatever the fault was, the pool must be able to close with every slot accounted for.
function App:finish()
  if self.stop_load then
    self.stop_load()
  end
  if self.opened then
    self.opened = false
    self:run("call", "close", { timeout = 0 })
    self:reach { total = 0, waiting = 0 }
    local stats = self:stats()
    assert.equal(stats.acquired, stats.released)
  end
end

return function(title, define)
  for _, place in ipairs { "in a script", jit and "in nginx" or nil } do
    busted.describe(("%s, %s"):format(title, place), function()
      local app = setmetatable({}, App)
      if place == "in nginx" then
        busted.setup(function()
          app.server = nginx.start { locations = { ["/"] = HANDLER }, http = "client_body_buffer_size 1m;" }
        end)
        busted.teardown(function()
          assert.equal(0, app.server:stop "QUIT")
          assert.same({}, app.server:problems())
        end)
      end
      busted.after_each(function()
        app:finish()
      end)
      define(app)
    end)
  end
end
