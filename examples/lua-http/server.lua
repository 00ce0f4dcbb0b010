-- A guest book on lua-http. Each request runs in a cqueues coroutine, in which cistern's calls yield.
--
-- usage: lua5.4 server.lua DATABASE_URL PORT
local cistern = require "cistern"
local cjson = require "cjson"
local http_headers = require "http.headers"
local http_server = require "http.server"

local LONGEST_ENTRY, READ_TIMEOUT = 1000, 5
local BUSY = { timeout = true, overloaded = true, unavailable = true }

local url, port = arg[1], tonumber(arg[2])
if not port then
  io.stderr:write "usage: lua5.4 server.lua DATABASE_URL PORT\n"
  os.exit(2)
end

local pool = assert(cistern.pool { name = "guest-book", url = url, max = 4, max_waiting = 256 })
assert(pool:script "create table if not exists entries (id bigserial primary key, text text not null)")

local function answer(status, rows, message, code)
  if rows then
    return status, rows
  elseif code == "invalid" or code:find "^22" then -- the SQLSTATE class of bad data
    return 400, { error = message }
  end
  io.stderr:write(message, "\n")
  return BUSY[code] and 503 or 500, { error = code }
end

local routes = {
  ["GET /entries"] = function()
    return answer(200, pool:query "select id, text from entries order by id desc limit 20")
  end,
  ["POST /entries"] = function(stream)
    local text = stream:get_body_chars(LONGEST_ENTRY + 1, READ_TIMEOUT) or ""
    if #text == 0 or #text > LONGEST_ENTRY then
      return 400, { error = ("an entry has 1 to %d bytes"):format(LONGEST_ENTRY) }
    end
    return answer(201, pool:query("insert into entries (text) values ($1) returning id, text", text))
  end,
}

local function serve(_, stream)
  local request = stream:get_headers(READ_TIMEOUT)
  if not request then
    return
  end
  local route = routes[("%s %s"):format(request:get ":method", request:get ":path")]
  local status, body = 404, { error = "not found" }
  if route then
    status, body = route(stream)
  end
  local text = next(body) and cjson.encode(body) or "[]"
  local response = http_headers.new()
  response:append(":status", tostring(status))
  response:append("content-type", "application/json")
  response:append("content-length", tostring(#text))
  if stream:write_headers(response, false) then
    stream:write_chunk(text, true)
  end
end

local server = assert(http_server.listen {
  host = "127.0.0.1",
  port = port,
  tls = false,
  onstream = serve,
  onerror = function(_, _, operation, problem)
    io.stderr:write(("%s failed: %s\n"):format(operation, problem))
  end,
})
assert(server:loop())
