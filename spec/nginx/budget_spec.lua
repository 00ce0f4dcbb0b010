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
for index = 1, 300 do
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
    local clients = process.spawn(process.lua { source = CLIENTS, server.url .. "/", control })
    local watch, most_at_work = fleet.watch(database, "web"), 0
    local function look()
      local held, at_work = watch.look()
      most_at_work = math.max(most_at_work, at_work)
      return held
    end
    local function settle()
      eventually(function()
        local held, workers = look(), server:workers()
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
    assert.is_true(watch.most <= 24, watch.most)
    server:reload()
    settle()
    files.write(control, "stop")
    assert.equal(0, clients:wait(), clients:errors())
    assert.is_true(most_at_work <= 24, most_at_work)
    assert.is_true(watch.most <= 24 + 4, watch.most) -- each new worker may open one to ask
    assert.same({}, server:problems())
    server:stop()
  end)
end)
