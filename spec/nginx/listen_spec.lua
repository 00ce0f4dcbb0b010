local eventually = require "spec.support.eventually"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local LISTENING = "query like 'listen%' and state = 'idle'"

local function reach_listeners(count)
  eventually(function()
    assert.equal(count, database:sessions(LISTENING))
  end)
end

describe("a listener in nginx", function()
  local server

  local function start(init_worker)
    server = nginx.start {
      env = { DATABASE_URL = database.url },
      init = [[
        local pool = assert(require("cistern").pool { url = os.getenv "DATABASE_URL", check_after = "1h" })
        package.loaded.state = { pool = pool, seen = {}, in_master = select(2, pool:listen "a") }
      ]],
      init_worker = init_worker,
      server = "lua_check_client_abort on;",
      locations = {
        ["/master"] = [[ngx.print(require("state").in_master)]],
        ["/seen"] = [[ngx.print(table.concat(require("state").seen, ","))]],
        ["/shrink"] = [[assert(require("state").pool:configure { min = 0, max = 1 })]],
        ["/poll"] = [[
          local state = require "state"
          state.kept = assert(state.pool:listen "a")
          ngx.print(assert(state.kept:wait(20)).payload)
        ]],
        ["/kept"] = [[ngx.print((select(2, require("state").kept:wait(0))))]],
      },
    }
  end

  after_each(function()
    assert.same({}, server:problems())
    server:stop()
    reach_listeners(0)
  end)

  it("is refused in the master", function()
    start()
    assert.matches("master process", server:text "/master")
  end)

  it("serves a long poll, and ends with its request", function()
    start()
    local request = server:send "/poll"
    reach_listeners(1)
    database:sql "notify a, 'hello'"
    assert.equal("hello", request:response().body)
    reach_listeners(0)
    assert.matches("request ended", server:text "/kept")

    request = server:send "/poll"
    reach_listeners(1)
    request:abort()
    reach_listeners(0)
  end)

  it("runs in a timer through a shrink and a killed backend, and lets its worker exit", function()
    start [[
      ngx.timer.at(0, function()
        local state = require "state"
        local listener = assert(state.pool:listen "a")
        local found = listener:wait()
        while found do
          table.insert(state.seen, found.gap and "gap" or found.payload)
          found = listener:wait()
        end
      end)
    ]]
    local function reach(seen)
      eventually(function()
        assert.equal(seen, server:text "/seen")
      end)
    end
    reach_listeners(1)
    server:text "/shrink"
    database:sql "notify a, 'before'"
    reach "before"
    database:sql([[select pg_terminate_backend(pid) from pg_stat_activity
      where datname = current_database() and query like 'listen%']])
    reach "before,gap"
    database:sql "notify a, 'after'"
    reach "before,gap,after"
    assert.equal(0, server:stop "QUIT")
  end)
end)
