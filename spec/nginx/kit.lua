-- What the nginx specs share: a server that knows the database, a gate that holds queries up, and waits.

local assert = require "luassert"
local eventually = require "spec.support.eventually"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"

local kit = { database = postgres.shared() }

kit.database:sql "create table gate (); create table notes (n int)"

local PREAMBLE = [[
local cistern, cjson, url = require "cistern", require "cjson", os.getenv "DATABASE_URL"
local function reply(value) ngx.print(cjson.encode(value)) end
]]

local server, gatekeeper

--- As nginx.start, but all Lua can use `cistern`, `url` and `reply(value)`, and /stats has the pool "shop".
function kit.start(options)
  options.env = { DATABASE_URL = options.url or kit.database.url, CISTERN_BUILD = paths.build }
  local locations = { ["/stats"] = PREAMBLE .. "reply(cistern.get('shop'):stats())" }
  for path, code in pairs(options.locations or {}) do
    locations[path] = PREAMBLE .. code
  end
  options.locations = locations
  options.init = options.init and PREAMBLE .. options.init
  options.init_worker = options.init_worker and PREAMBLE .. options.init_worker
  server = nginx.start(options)
  return server
end

--- Holds up the statement `select from gate` until open_gate().
function kit.close_gate()
  gatekeeper = kit.database:connect()
  gatekeeper:sql "begin; lock table gate"
end

function kit.open_gate()
  if gatekeeper then
    gatekeeper:close()
  end
end

function kit.await_sessions(count, condition)
  eventually(function()
    assert.equal(count, kit.database:sessions(condition))
  end)
end

function kit.await_at_gate(count)
  kit.await_sessions(count, "wait_event = 'relation'")
end

--- Waits until the only worker's pool has these figures.
function kit.await_stats(expected)
  eventually(function()
    local stats = server:json "/stats"
    for name, value in pairs(expected) do
      assert.equal(value, stats[name], name)
    end
  end)
end

--- Stops the server gracefully. It must leave no session, and have logged no problem but those that match
--- the server's option `expected`.
function kit.stop()
  kit.open_gate()
  assert.equal(0, server:stop "QUIT")
  kit.await_sessions(0)
  kit.database:sql "truncate notes"
  local unexpected = {}
  for _, line in ipairs(server:problems()) do
    if not (server.options.expected and line:find(server.options.expected)) then
      unexpected[#unexpected + 1] = line
    end
  end
  assert.same({}, unexpected)
end

return kit
