-- The monitor outside nginx, with a token.
local busted = require "busted"
local cjson = require "cjson"
local monitor = require "cistern.monitor"
local pools = require "spec.support.pools"
local stub = require "luassert.stub"

local kit = { AUTHORIZED = { authorization = "bearer sesame" } }

---@param request table
---@return integer code
---@return string body
function kit.ask(request)
  local code, _, body = monitor.handle(request)
  return code, body
end

---@param path string
---@param body? string
---@param headers? table by default, those with the token
---@return integer code
---@return table answer
function kit.post(path, body, headers)
  local code, answer =
    kit.ask { method = "POST", path = path, body = body, headers = headers or kit.AUTHORIZED }
  return code, cjson.decode(answer)
end

---Call in a describe block. Each test starts with the token set, and with a stub for the log of actions as `kit.log`.
---@param database table
---@return fun(options?: table): cistern.Pool open names each pool anew, since orders go by name and outlive it
function kit.opener(database)
  local open, opened = pools.opener(database), 0
  busted.before_each(function()
    assert(monitor.configure { token = "sesame" })
    kit.log = stub(require "cistern.monitor.logger", "action")
  end)
  busted.after_each(function()
    kit.log:revert()
  end)
  return function(options)
    opened = opened + 1
    options = options or {}
    options.name = options.name or "pool-" .. opened
    return open(options)
  end
end

return kit
