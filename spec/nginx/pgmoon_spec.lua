local eventually = require "spec.support.eventually"
local http = require "spec.support.http"
local nginx = require "spec.support.nginx"
local peers = require "spec.pgmoon.peers"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
database:sql "create table items (id serial primary key, n int)"

local INIT = [[
  local pool = assert(require("cistern").pool {
    url = os.getenv "DATABASE_URL", max = 2, acquire_timeout = 30, clients = { guest = { deny = true } },
  })
  assert(require("cistern.pgmoon").install { pool = pool, client = function() return ngx.var.arg_client end })
]]

local LOCATIONS = {
  ["/add"] = [[
    local pg = require("pgmoon").new {}
    if not (pg:connect() and pg:query "begin") then
      ngx.status = 503
      return ngx.print((require("pgmoon").last_error()))
    end
    local n = assert(pg:query("insert into items (n) values ($1) returning n", tonumber(ngx.var.arg_n)))[1].n
    if not ngx.var.arg_forget then
      assert(pg:query "commit")
      assert(pg:keepalive())
    end
    ngx.print(n)
  ]],
  ["/recover"] = [[
    local pgmoon = require "pgmoon"
    local first, second = pgmoon.new {}, pgmoon.new {}
    assert(first:connect() and second:connect() and not first:query "select 1 / 0")
    local code = pgmoon.last_error()
    assert(second:query "select 1")
    ngx.print(code, " ", tostring((pgmoon.last_error())))
  ]],
  ["/listen"] = [[
    local pg = require("pgmoon").new {}
    assert(pg:connect() and pg:query "listen a" and pg:query "notify a, 'heard'")
    ngx.print(assert(pg:wait_for_notification()).payload)
  ]],
}

local LAPIS_CONFIG = [[
  require "lapis.config"("development", { postgres = {}, logging = { queries = false, requests = false } })
]]

local LAPIS_APP = [[
  local Items = require("lapis.db.model").Model:extend "items"
  local app = require("lapis").Application()
  app:get("/lapis", function(self)
    return { json = { n = Items:find(Items:create({ n = tonumber(self.params.n) }).id).n } }
  end)
  function app:handle_error(problem)
    local code = require("pgmoon").last_error()
    return { status = code and 503 or 500, layout = false, code or problem }
  end
  return app
]]

for _, cache in ipairs { "on", "off" } do
  describe("the pgmoon adapter with lua_code_cache " .. cache, function()
    local lapis = peers.path("lapis", "LAPIS_DIR")
    local server

    setup(function()
      server = nginx.start {
        env = { DATABASE_URL = database.url },
        http = ("lua_code_cache %s;"):format(cache),
        init = INIT,
        locations = LOCATIONS,
        server = [[location = /lapis { content_by_lua_block { require("lapis").serve "app" } }]],
        files = { ["app.lua"] = LAPIS_APP, ["config.lua"] = LAPIS_CONFIG },
        lua_path = lapis,
      }
    end)

    after_each(function()
      database:sql "delete from items"
      for _, line in ipairs(server:problems()) do
        assert.matches("lua_code_cache is off", line)
      end
    end)

    teardown(function()
      assert.equal(0, server:stop "QUIT")
    end)

    it("serves transactions side by side", function()
      local requests = {}
      for n = 1, 12 do
        requests[n] = server.url .. "/add?n=" .. n
      end
      for n, response in ipairs(http.all(requests)) do
        assert.equal(tostring(n), response.body)
      end
      assert.equal(12, database:number "select count(distinct n) from items")
      eventually(function()
        return database:sessions() <= 2
      end)
    end)

    it("rolls back what a request leaves open", function()
      for n = 1, 3 do
        assert.equal(tostring(n), server:text("/add?forget=1&n=" .. n))
      end
      eventually(function()
        return database:sessions "state <> 'idle'" == 0
      end)
      assert.equal(0, database:number "select count(*) from items")
    end)

    it("lets the application answer 503", function()
      local response = server:get "/add?n=1&client=guest"
      assert.same({ 503, "denied" }, { response.status, response.body })
    end)

    it("forgets the request's last error at any object's success", function()
      assert.equal("22012 nil", server:text "/recover")
    end)

    it("waits for a notification", function()
      assert.equal("heard", server:text "/listen")
    end)

    if lapis then
      it("carries a Lapis application", function()
        assert.same({ n = 7 }, server:json "/lapis?n=7")
        local response = server:get "/lapis?n=7&client=guest"
        assert.same({ 503, "denied" }, { response.status, response.body })
      end)
    end
  end)
end
