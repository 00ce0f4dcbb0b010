-- What the nginx specs share: a server that knows the database, a gate that holds queries up, and waits.

local assert = require "luassert"
local cjson = require "cjson"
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

--- What the server shows of each of the ways in holders.lua, with the gate closed.
kit.HOLDING = {
  query = "wait_event = 'relation'",
  statement = "wait_event = 'relation'",
  nested_query = "wait_event = 'relation'",
  nested_statement = "wait_event = 'relation'",
  iterator = "wait_event = 'relation'",
  nested_sleep = "state = 'idle in transaction' and query like 'insert%'",
  transaction = "state = 'idle in transaction' and query like 'insert%'",
  lease = "state = 'idle in transaction' and query like 'insert%'",
}

local server, gatekeeper

--- As nginx.start, but all Lua can use `cistern`, `url` and `reply(value)`, and /stats has the pool "shop".
--- `stream.sessions` is to that block what `locations` is to http.
function kit.start(options)
  options.env = { DATABASE_URL = options.url or kit.database.url, CISTERN_BUILD = paths.build }
  local locations = { ["/stats"] = PREAMBLE .. "reply(cistern.get('shop'):stats())" }
  for path, code in pairs(options.locations or {}) do
    locations[path] = PREAMBLE .. code
  end
  options.locations = locations
  options.init = options.init and PREAMBLE .. options.init
  options.init_worker = options.init_worker and PREAMBLE .. options.init_worker
  local stream = options.stream
  if stream then
    stream.init = stream.init and PREAMBLE .. stream.init
    stream.init_worker = stream.init_worker and PREAMBLE .. stream.init_worker
    stream.servers = stream.servers or {}
    for name, code in pairs(stream.sessions or {}) do
      stream.servers[name] = ("content_by_lua_block { %s %s }"):format(PREAMBLE, code)
    end
  end
  server = nginx.start(options)
  return server
end

--- What a server of the stream block replies before it closes.
function kit.hear(connection)
  local text, problem = connection:receive "*a"
  connection:close()
  assert(text, ("%s\n%s"):format(problem, table.concat(server:problems(), "\n")))
  return cjson.decode(text)
end

--- Takes busted's `it` and `pending`, and what nginx.lacks does. Gives an `it` for the specs that need that.
function kit.needing(it, pending, need)
  local reason = nginx.lacks(need)
  return reason and function(name)
    pending(("%s: %s"):format(name, reason))
  end or it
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
