local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local http = require "spec.support.http"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()

describe("the lua-http example", function()
  local server, base

  local function post(text)
    return { url = base .. "/entries", method = "POST", body = text }
  end

  setup(function()
    local port = process.free_port()
    base = "http://127.0.0.1:" .. port
    local command = process.lua { paths.root .. "/examples/lua-http/server.lua", database.url, port }
    command.env.LUA_PATH = paths.lua_path .. "/usr/share/lua/5.1/?.lua"
    server = process.spawn(command)
    server:await(function()
      return http.request(base .. "/entries").body == "[]"
    end)
  end)

  teardown(function()
    assert.equal("", server:errors())
    server:stop()
  end)

  it("serves other requests while queries wait, on four connections", function()
    local gate, requests = database:connect(), {}
    gate:sql "begin; lock table entries"
    for n = 1, 20 do
      requests[n] = post("it's " .. n)
    end
    local responses = http.all(requests, function()
      eventually(function()
        return database:sessions "wait_event = 'relation'" == 4
      end)
      assert.equal(404, http.request(base .. "/other").status)
      gate:close()
    end)
    for n, response in ipairs(responses) do
      assert.same({ 201, "it's " .. n }, { response.status, cjson.decode(response.body)[1].text })
    end
    assert.equal(20, #cjson.decode(http.request(base .. "/entries").body))
    assert.equal(4, database:sessions())
  end)

  it("says what is wrong with an entry", function()
    for text, cause in pairs { [""] = "1 to 1000", ["a\0"] = "zero byte", ["\255"] = "UTF8" } do
      local response = http.request(post(text))
      assert.equal(400, response.status)
      assert.matches(cause, response.body)
    end
  end)
end)
