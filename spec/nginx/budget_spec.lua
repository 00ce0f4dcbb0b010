local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local fleet = require "spec.support.fleet"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()

local CLIENTS = [[
local http, files = require "spec.support.http", require "spec.support.files"
local requests = {}
for index = 1, tonumber(arg[3]) do
  requests[index] = arg[1]
end
repeat
  for _, response in ipairs(http.all(requests)) do
    assert(response.status == 200, response.body)
  end
until files.read(arg[2]) == "stop"
]]

describe("a budget in nginx", function()
  it("holds through a reload under load, and no request fails", function()
    local server = nginx.start {
      workers = 4,
      env = { DATABASE_URL = database.url },
      init = [[assert(require("cistern").pool {
        name = "web", url = os.getenv "DATABASE_URL", max = 20, acquire_timeout = 30,
        budget = { name = "web", total = 24 },
      })]],
      init_worker = [[require("cistern").start()]],
      locations = { ["/"] = [[assert(require("cistern").get("web"):query "select pg_sleep(0.02)")]] },
    }
    local control = process.file("control", "")
    local clients = process.spawn(process.lua { source = CLIENTS, server.url .. "/", control, 300 })
    local watch = fleet.watch(database, "web")
    local function settle()
      eventually(function()
        local held, workers = watch.look(), server:workers()
        table.sort(workers)
        local members =
          "select string_agg(pid::text, ' ' order by pid) from cistern.members_v1 where claim = 6"
        assert.same({ 4, table.concat(workers, " ") }, { #workers, database:value(members) })
        assert.is_true(held >= 20)
      end, { timeout = 40 })
    end

    settle()
    watch.most = 0
    watch.keep(0.3)
    assert.is_true(watch.most > 0 and watch.most <= 24, watch.most)
    server:reload()
    settle()
    files.write(control, "stop")
    assert.equal(0, clients:wait(), clients:errors())
    assert.is_true(watch.most > 0 and watch.most <= 24 + 4, watch.most) -- one for each new worker
    assert.same({}, server:problems())
    server:stop()
  end)

  it("serves new workers, and old ones, for as long as the old ones drain and outnumber the total", function()
    local finish = process.file("finish", "")
    local server = nginx.start {
      workers = 1,
      env = { DATABASE_URL = database.url, FINISH = finish },
      init = [[assert(require("cistern").pool {
        name = "drain", url = os.getenv "DATABASE_URL", acquire_timeout = 10,
        budget = { name = "drain", total = 1 },
      })]],
      init_worker = [[require("cistern").start()]],
      locations = {
        ["/"] = [[assert(require("cistern").get("drain"):query "select 1")]],
        ["/socket"] = [[
          while require("spec.support.files").read(os.getenv "FINISH") == "" do
            assert(require("cistern").get("drain"):query "select 1")
            ngx.sleep(0.5)
          end]],
      },
    }
    local function await(count, condition)
      local sql = "select count(*) from cistern.members_v1 where budget = 'drain' and " .. condition
      eventually(function()
        return database:number(sql) == count
      end, { timeout = 40 })
    end
    local sockets = {}
    for index = 1, 2 do
      sockets[index] = server:send("/socket", { timeout = 120 })
      await(index, "demand > 0")
      server:send_reload()
      await(index + 1, "true")
      await(index, "min < 0") -- the old worker accepts no more
    end
    await(0, "claim > 0 and demand = 0") -- the last is a newcomer no more
    local ends = process.now() + 1
    repeat
      assert.equal(200, server:send("/", { timeout = 60 }):response().status)
    until process.now() > ends
    files.write(finish, "now")
    assert.same({ 200, 200 }, { sockets[1]:response().status, sockets[2]:response().status })
    await(1, "true")
    assert.same({}, server:problems())
    server:stop()
  end)

  it("serves a reload's new workers while the old ones hold the whole total in transactions", function()
    local finish = process.file("finish", "")
    local server = nginx.start {
      workers = 2,
      env = { DATABASE_URL = database.url, FINISH = finish },
      init = [[assert(require("cistern").pool {
        name = "tight", url = os.getenv "DATABASE_URL", max = 20, acquire_timeout = 10,
        budget = { name = "tight", total = 8 },
      })]],
      init_worker = [[require("cistern").start()]],
      locations = {
        ["/"] = [[assert(require("cistern").get("tight"):query "select pg_sleep(0.02)")]],
        ["/hold"] = [[
          local pool = require("cistern").get "tight"
          ngx.shared.holders:add(ngx.worker.pid(), 0)
          if ngx.shared.holders:incr(ngx.worker.pid(), 1) > 4 then
            return ngx.print "enough"
          end
          assert(pool:with({ acquire_timeout = 60 }):transaction(function(conn)
            assert(conn:query "select 1")
            while require("spec.support.files").read(os.getenv "FINISH") == "" do
              ngx.sleep(0.05)
            end
            return true
          end))
          ngx.print "committed"]],
      },
      http = "lua_shared_dict holders 1m;",
    }
    local holds, watch = {}, fleet.watch(database, "tight")
    eventually(function()
      return database:number "select count(*) from cistern.members_v1 where budget = 'tight'" == 2
    end)
    for index = 1, 60 do
      holds[index] = server:send("/hold", { timeout = 120 })
    end
    local function transactions()
      return database:sessions("state = 'idle in transaction' and " .. fleet.named "tight")
    end
    eventually(function()
      return transactions() == 8
    end, { timeout = 40 })

    server:reload()
    local control = process.file("control", "")
    local clients = process.spawn(process.lua { source = CLIENTS, server.url .. "/", control, 20 })
    watch.most = 0
    eventually(function()
      return select(2, watch.look()) == 4 -- half the total
    end, { timeout = 40 })
    watch.keep(2)
    assert.equal(8, transactions())
    files.write(finish, "now")
    local committed = 0
    for _, hold in ipairs(holds) do
      committed = committed + (hold:response().body == "committed" and 1 or 0)
    end
    assert.equal(8, committed)
    eventually(function()
      return select(2, watch.look()) == 8 and #server:workers() == 2
    end, { timeout = 40 })
    files.write(control, "stop")
    assert.equal(0, clients:wait(), clients:errors())
    assert.is_true(watch.most > 0 and watch.most <= 8 + 4 + 4, watch.most) -- and each member may open one to renew on
    assert.same({}, server:problems())
    server:stop()
  end)
end)
