local cistern = require "cistern"
local cjson = require "cjson"
local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.credentials.kit"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"
local uv = require "luv"

local server, value, fails = kit.server, pools.value, pools.fails

local function wait_until(condition)
  local deadline = cistern.now() + 20
  while not condition() do
    assert(cistern.now() < deadline, "the condition never held")
    cistern.sleep(0.005)
  end
end

local function password_of(role, valid_for)
  return function()
    return { password = role.password, valid_for = valid_for }
  end
end

local function events_of(pool, ...)
  local list = {}
  for _, name in ipairs { ... } do
    pool:on(name, function(event)
      list[#list + 1] = event
    end)
  end
  return list
end

local function in_luv(...)
  for _, body in ipairs { ... } do
    coroutine.wrap(body)()
  end
  uv.run()
end

describe("credentials", function()
  local open, role = pools.opener(server), nil

  before_each(function()
    role = kit.role()
  end)

  it("are fetched once for all who wait, and no login is tried without them", function()
    local calls = 0
    local pool = open {
      url = server:url_with { user = "nobody", password = "outranked" },
      min = 2,
      credentials = function()
        calls = calls + 1
        cqueues.sleep(0.1)
        return { user = role.name, password = role.password }
      end,
    }
    pools.many(20, function()
      assert.equal(role.name, value(pool, "select current_user::text"))
    end)
    local stats = pool:stats()
    assert.same({ 1, 1, 0, 0 }, { calls, stats.credentials_fetches, stats.connect_errors, stats.closed })
    assert.is_nil(server:log():find "nobody")
  end)

  for name, together in pairs { ["a script"] = false, cqueues = pools.together, luv = in_luv } do
    it("follow a rotation that nothing announced, in " .. name, function()
      local loop = name == "luv" and "luv" or nil
      local store = open { loop = loop }
      local pool = open {
        url = role.url,
        loop = loop,
        max_uses = 1,
        credentials = function()
          cistern.sleep(0.001)
          return { password = value(store, "select password from secrets where role = $1", role.name) }
        end,
      }
      local trouble, served = events_of(pool, "down", "connect_error", "credentials_error"), 0
      local function work(rotates)
        return function()
          for i = 1, 12 do
            if rotates and i % 4 == 0 then
              role:rotate()
            end
            local one = value(pool, "select 1")
            served = served + one
          end
        end
      end
      if together then
        together(work(true), work(), work())
      else
        work(true)()
      end
      assert.equal(together and 36 or 12, served)
      assert.is_true(role:refusals() > 0 and pool:stats().credentials_fetches > 1)
      assert.same({}, trouble)
      store:configure { loop = "auto" }
      pool:configure { loop = "auto", credentials = false }
    end)

    it("cannot be fetched through their own pool, in " .. name, function()
      local pool, refusals = nil, {}
      pool = open {
        url = role.url,
        loop = name == "luv" and "luv" or nil,
        credentials = function()
          refusals = {
            select(2, pool:query "select 1"),
            select(2, pool:with({}):acquire()),
            (select(2, pool:wait_ready())),
          }
          return { password = role.password }
        end,
      }
      local run = together or pcall
      run(function()
        pool:query "select 1"
      end)
      pool:configure { loop = "auto" }
      for i = 1, 3 do
        assert.equal("a pool cannot be used to fetch its own credentials", refusals[i])
      end
      assert.equal(1, pool:stats().queries)
    end)
  end

  it("are renewed before they expire, and a new password closes nothing", function()
    local pool = open { url = role.url, min = 2, credentials = password_of(role, "150ms") }
    assert(pool:wait_ready())
    role:rotate()
    local fetches = pool:stats().credentials_fetches
    wait_until(function()
      return pool:stats().credentials_fetches > fetches + 1
    end)
    assert(pool:configure { min = 3 })
    assert(pool:wait_ready())
    assert.same({ 0, 0 }, { role:refusals(), pool:stats().closed })
  end)

  it("are not tried once they have expired while a script was away", function()
    local pool = open { url = role.url, min = 1, credentials = password_of(role, 0.1) }
    assert(pool:wait_ready())
    role:rotate()
    cqueues.sleep(0.15)
    pool:kill { id = pool:connections()[1].id }
    cqueues.sleep(0.05)
    assert.equal(1, value(pool, "select 1"))
    assert.same({ 0, 0 }, { role:refusals(), pool:stats().connect_errors })
  end)

  it("that are always about to expire are not fetched without pause", function()
    local pool = open { url = role.url, credentials = password_of(role, 0) }
    local started = cistern.now()
    assert.equal(1, value(pool, "select 1"))
    cistern.sleep(0.3)
    assert.is_true(pool:stats().credentials_fetches <= 2 + (cistern.now() - started) / 0.03)
  end)

  it("that are wrong fail callers with the server's words, and cause no storm", function()
    local password = "wr0ng"
    local pool = open {
      url = role.url,
      acquire_timeout = 30,
      credentials = function()
        return { password = password }
      end,
    }
    local started = cistern.now()
    local cause = ('FATAL: password authentication failed for user "%s"$'):format(role.name)
    fails("unavailable", cause, pool:query "select 1")
    local took = cistern.now() - started
    assert.is_true(took < 20 and pool:stats().down)
    assert.is_true(pool:stats().credentials_fetches < 8 + took and role:refusals() < 16 + 2 * took)
    password = role.password
    wait_until(function()
      return pool:query "select 1"
    end)
  end)

  it("are replaced at a refusal, while another host is silent", function()
    local silent = proxy.start(server, { connect_delay = 3600 })
    local pool = open {
      url = ("postgresql://%s@127.0.0.1:%d,127.0.0.1:%d/postgres"):format(
        role.name,
        server.port,
        silent.port
      ),
      min = 0,
      max_uses = 1,
      connect_timeout = "1h",
      acquire_timeout = 20,
      credentials = password_of(role),
    }
    assert.equal(1, value(pool, "select 1"))
    role:rotate()
    assert.equal(1, value(pool, "select 1"))
    assert.equal(2, pool:stats().credentials_fetches)
  end)

  it("are fetched again when their role may no longer log in, or connect to the database", function()
    local disabled, revoked = kit.role(), kit.role()
    server:sql "create database guarded"
    server:sql(
      ("revoke connect on database guarded from public; grant connect on database guarded to %s"):format(
        role.name
      )
    )
    server:sql(("alter role %s nologin"):format(disabled.name))
    local users = { disabled, revoked, role }
    local pool = open {
      url = server:url_with { database = "guarded" },
      credentials = function()
        local user = table.remove(users, 1)
        return { user = user.name, password = user.password }
      end,
    }
    assert.equal(role.name, value(pool, "select current_user::text"))
    assert.equal(0, pool:stats().connect_errors)
  end)

  it("are not fetched again for a failure that is no refusal", function()
    local url = server:url_with { user = role.name, database = "missing" }
    local pool = open { url = url, acquire_timeout = 0.2, credentials = password_of(role) }
    wait_until(function()
      return pool:stats().connect_errors > 2
    end)
    fails("unavailable", 'FATAL: database "missing" does not exist$', pool:query "select 1")
    assert.equal(1, pool:stats().credentials_fetches)
  end)

  it("may be a long token of any bytes but zero", function()
    local bytes = {}
    for byte = 1, 255 do
      bytes[byte] = string.char(byte)
    end
    local token = role:rotate(table.concat(bytes, "", 1, 127):rep(20))
    assert.equal(1, value(open { url = role.url, credentials = password_of(role) }, "select 1"))
    -- SQL could not hold the longer one, so it is only seen to reach the server.
    role.password = (token .. table.concat(bytes)):rep(4)
    local pool = open { url = role.url, credentials = password_of(role) }
    wait_until(function()
      return role:refusals() > 0
    end)
    assert.equal(0, pool:stats().credentials_errors)
  end)

  it("that cannot be fetched are reported, cost no connection, and show no secret", function()
    local script = [[
      local cistern, cjson = require "cistern", require "cjson"
      local url, secret, folder = ...
      local answers = {
        function() return { password = secret, valid_for = 0.07 } end,
        function() error("the store said " .. secret .. "\n!", 0) end,
        function() return nil, secret .. " is sealed" end,
        function() error('vault.lua:12: 403 from 10.0.0.1:8200: {"password":"A1a-unseen"} t=a%2Fb9cdef', 0) end,
        function() error { secret } end,
        function() end,
        function() return secret end,
        function() return { secret } end,
        function() return { [secret] = true } end,
        function() return {} end,
        function() return { valid_for = "5m" } end,
        function() return { password = { secret } } end,
        function() return { password = secret .. "\0" } end,
        function() return { password = "" } end,
        function() return { password = secret:rep(20000) } end,
        function() return { user = 7 } end,
        function() return { valid_for = secret } end,
        function() return { valid_for = -1 } end,
        function() return setmetatable({}, { __index = function() error(secret) end }) end,
      }
      local pool = assert(cistern.pool { url = url, password = secret, min = 1, record = folder })
      local backend = assert(pool:query "select pg_backend_pid() as pid")[1].pid
      local failed
      pool:on("credentials_error", function(event) failed = failed or event.message end)
      for i = 2, #answers do
        local calls = 0
        assert(pool:configure { credentials = function()
          calls = calls + 1
          return answers[calls == 1 and 1 or i]()
        end })
        cistern.sleep(0)
        failed = nil
        repeat cistern.sleep(0.01) until failed
        print(failed)
        assert(pool:stats().credentials_error == failed)
        assert(assert(pool:query "select pg_backend_pid() as pid")[1].pid == backend)
      end
      io.stderr:write(cjson.encode(pool:stats()), require("cistern.monitor").prometheus())
      pool:close()
    ]]
    local folder = process.directory "recording"
    role:rotate "open sesame"
    local ran =
      process.run(process.lua { process.file("script.lua", script), role.url, role.password, folder })
    assert.equal(0, ran.status, ran.errors)
    local fields = "the function's table may have only the fields user, password and valid_for"
    local duration = 'valid_for must be a number of seconds that is not negative, or a duration such as "15m"'
    local expected = {
      "the store said *** !",
      "*** is sealed",
      'vault.lua:12: 403 from 10.0.0.1:8200: {"password":"***"} ***',
      "the function failed with a table",
      "the function returned nothing",
      "the function must return a table with user, password or valid_for, not a string",
      fields,
      fields,
      "password is missing, though the last fetch gave one",
      "password is missing, though the last fetch gave one",
      "password must be a string, not a table",
      "password contains a zero byte",
      "password must have from 1 to 65534 bytes",
      "password must have from 1 to 65534 bytes",
      "user must be a string, not a number",
      duration,
      duration,
      "the function's table could not be read",
    }
    assert.equal(
      table.concat(expected, "\n") .. "\n",
      (ran.output:gsub("cannot fetch the credentials: ", ""))
    )
    assert.matches(
      "cistern: pool 'default': cannot fetch the credentials: *** is sealed (1 in a row)",
      ran.errors,
      1,
      true
    )
    assert.matches("cistern_credentials_errors_total%b{} [1-9]", ran.errors)
    assert.is_nil(ran.errors:find(role.password, 1, true))
    assert.equal(1, process.run({ "grep", "-r", role.password, folder }).status)
  end)

  it("keep their user when a fetch has lost it", function()
    local user = role.name
    local pool = open {
      credentials = function()
        return { user = user, password = role.password, valid_for = 0.1 }
      end,
    }
    assert(pool:wait_ready(20))
    user = nil
    wait_until(function()
      return pool:stats().credentials_error
    end)
    assert.matches("user is missing", pool:stats().credentials_error)
    assert(pool:configure { min = 4 })
    assert(pool:wait_ready(20))
    assert.equal(4, role:sessions())
  end)

  it("keep connections that outlived an outage of the store, if its first answer is stale", function()
    local password = role.password
    local pool = open {
      url = role.url,
      min = 6,
      credentials = function()
        return password and { password = password, valid_for = 0.1 }
      end,
    }
    assert(pool:wait_ready(20))
    password = nil
    wait_until(function()
      return pool:stats().credentials_error
    end)
    assert(pool:configure { max_lifetime = 0.1 })
    cistern.sleep(0.1)
    password = "stale"
    wait_until(function()
      return role:refusals() > 4
    end)
    assert.is_true(pool:stats().total >= 2)
    assert.equal(1, value(pool, "select 1"))
  end)

  for _, max in ipairs { 1, 2 } do
    it("may hold what a script waits for, in a pool of " .. max, function()
      local store, locked = open { name = "store", max = max, acquire_timeout = 20 }, false
      local pool = open {
        url = role.url,
        connect_timeout = 20,
        credentials = function()
          return store:transaction(function(tx)
            local row =
              assert(tx:query("select password from secrets where role = $1 for update", role.name))[1]
            locked = true
            assert(tx:query "select pg_sleep(1)")
            return row
          end)
        end,
      }
      wait_until(function()
        return locked
      end)
      assert(store:query("update secrets set password = password where role = $1", role.name))
      assert.equal(1, value(pool, "select 1"))
    end)
  end

  for name, together in pairs { ["a script"] = pcall, cqueues = pools.together } do
    for _, hang in ipairs { "a query", "a transaction" } do
      it(("give back what a dropped fetch holds in %s, in %s"):format(hang, name), function()
        finally(function()
          collectgarbage "restart"
        end)
        collectgarbage "stop"
        local store, calls, answer = open { name = "store", max = 2, acquire_timeout = 60 }, 0, nil
        local function fetch()
          calls = calls + 1
          local seconds = calls <= 2 and 60 or 0
          if hang == "a query" then
            store:query("select pg_sleep($1)", seconds)
          else
            store:transaction(function(tx)
              tx:query "select 1"
              cistern.sleep(seconds)
            end)
          end
          return { password = role.password }
        end
        together(function()
          local pool = open { url = role.url, connect_timeout = 0.3, credentials = fetch }
          wait_until(function()
            return calls > 2 and store:stats().busy == 0 and not pool:stats().credentials_error
          end)
          assert(pool:configure { connect_timeout = 20 })
          answer = pool:wait_ready() and value(pool, "select 1")
        end)
        assert.equal(1, answer)
      end)
    end
  end

  it("give the cause to a caller that needs a new connection, and recover", function()
    local sealed = false
    local pool = open {
      url = role.url,
      min = 1,
      acquire_timeout = 0.2,
      credentials = function()
        return not sealed and { password = role.password }, "the vault is sealed"
      end,
    }
    assert(pool:wait_ready())
    local conn = assert(pool:acquire())
    sealed = true
    role:rotate()
    wait_until(function()
      local _, message = pool:query "select 1"
      return message:find "cannot fetch the credentials: the vault is sealed"
    end)
    assert.equal(1, value(conn, "select 1"))
    assert.is_false(pool:stats().down)
    sealed = false
    assert.equal(1, value(pool:with { acquire_timeout = 20 }, "select 1"))
    assert.is_nil(pool:stats().credentials_error)
    conn:release()
  end)

  for name, together in pairs { ["a script"] = false, cqueues = pools.together } do
    it("go on after a fetch that hangs, and ignore its late answer, in " .. name, function()
      local calls, released, answered, in_time = 0, false, false, 0
      local pool = open { url = role.url, password = role.password, min = 1 }
      assert(pool:wait_ready())
      assert(pool:configure {
        connect_timeout = 0.5,
        credentials = function()
          calls = calls + 1
          if calls > 1 then
            return { password = role.password }
          end
          wait_until(function()
            return released
          end)
          answered = true
          return { password = "stale" }
        end,
      })
      local errors = events_of(pool, "credentials_error")
      local function body()
        wait_until(function()
          in_time = in_time + (value(pool, "select 1") == 1 and calls == 1 and 1 or 0)
          return calls == 2
        end)
        released = true
        wait_until(function()
          return answered
        end)
        assert(pool:configure { min = 2, connect_timeout = 20 })
        assert(pool:wait_ready())
      end
      if together then
        together(body)
      else
        body()
      end
      assert.is_true(in_time > 0)
      assert.equal(
        "cannot fetch the credentials: no answer within connect_timeout (500 ms)",
        errors[1].message
      )
      assert.same({ 2, 0, 0 }, { calls, role:refusals(), pool:stats().closed })
    end)
  end

  it("let a pool close during a fetch, and its loop end", function()
    local fetching
    local pool = open {
      url = role.url,
      connect_timeout = "1h",
      credentials = function()
        fetching = true
        cqueues.sleep(3600)
      end,
    }
    pools.together(function()
      local view = pool:with { acquire_timeout = 0.05 }
      fails("unavailable", "the credentials have yet to be fetched", view:query "select 1")
      assert.is_true(fetching and pool:close())
    end)
  end)

  it("that are overdue are not fetched for a close", function()
    local pool = open { url = role.url, min = 1, credentials = password_of(role, 0.1) }
    assert(pool:wait_ready())
    cqueues.sleep(0.1)
    local fetches = pool:stats().credentials_fetches
    assert(pool:close())
    assert.equal(fetches, pool:stats().credentials_fetches)
  end)

  it("are fetched once, however often configure repeats their function", function()
    local fetches = 0
    local function fetch()
      fetches = fetches + 1
      cistern.sleep(0.1)
      return { password = role.password }
    end
    local pool = open { min = 1, credentials = fetch }
    wait_until(function()
      assert(pool:configure { credentials = fetch })
      return pool:stats().idle == 1
    end)
    assert(pool:configure { credentials = fetch, min = 2 })
    pools.reach(pool, { idle = 2 })
    assert.equal(1, fetches)
  end)

  it("are fetched again before new connection settings are tried", function()
    local successor, current = kit.role(), role
    local function fetch()
      cistern.sleep(0.05)
      return { password = current.password }
    end
    local pool = open { url = role.url, min = 1, credentials = fetch }
    assert(pool:wait_ready())
    current = successor
    wait_until(function()
      assert(pool:configure { url = successor.url, credentials = fetch })
      return pool:stats().opened > 1
    end)
    wait_until(function()
      return value(pool, "select current_user") == successor.name
    end)
    local stats = pool:stats()
    assert.same({ 2, 0, 0 }, { stats.credentials_fetches, stats.connect_errors, successor:refusals() })
  end)

  it("retire the old user's connections, the listener's too, once the new user is let in", function()
    local successor, current = kit.role(), role
    local function fetch()
      return { user = current.name, password = current.password, valid_for = "1h" }
    end
    local pool = open { min = 3, credentials = fetch }
    assert(pool:wait_ready())
    local listener, lent = assert(pool:listen "news"), assert(pool:acquire())
    current = { name = successor.name, password = "wr0ng" }
    assert(pool:configure { -- another function is asked at once
      credentials = function()
        return fetch()
      end,
    })
    wait_until(function()
      return successor:refusals() > 0
    end)
    assert.equal(0, pool:stats().closed)
    current = successor
    assert.is_true(assert(listener:wait(20)).gap)
    wait_until(function()
      return role:sessions() == 1
    end)
    assert.equal(role.name, value(lent, "select current_user::text"))
    lent:release()
    wait_until(function()
      return role:sessions() == 0 and successor:sessions() >= 4
    end)
    server:sql "notify news"
    assert.equal("news", assert(listener:wait(20)).channel)
  end)

  for name, together in pairs { ["a script"] = false, cqueues = pools.together, luv = in_luv } do
    it("lend no connection of a user that expired while the program was away, in " .. name, function()
      local current, successor, user = role, kit.role(), nil
      local pool = open {
        min = 2,
        loop = name == "luv" and "luv" or nil,
        credentials = function()
          cistern.sleep(current == successor and 0.15 or 0)
          return { user = current.name, password = current.password, valid_for = 0.2 }
        end,
      }
      assert(pool:wait_ready())
      current = successor
      cqueues.sleep(0.25)
      local run = together or pcall
      run(function()
        user = value(pool, "select current_user::text")
        pool:configure { loop = "auto", credentials = false }
      end)
      assert.equal(successor.name, user)
    end)
  end

  it("are renewed to the end by a script that makes one short call now and then", function()
    local answers = 0
    local pool = open {
      url = role.url,
      credentials = function()
        cistern.sleep(answers > 0 and 0.15 or 0)
        answers = answers + 1
        return { password = role.password, valid_for = answers == 1 and 0.1 or nil }
      end,
    }
    cistern.sleep(0)
    cqueues.sleep(0.6)
    assert.equal(1, value(pool, "select 1"))
    assert.equal(2, answers)
  end)

  it("leave a script its turn after a fetch that blocked it past connect_timeout", function()
    local returned_at, gap
    local pool = open { url = role.url, password = role.password, min = 1 }
    assert(pool:wait_ready())
    assert(pool:configure {
      connect_timeout = 0.01,
      credentials = function()
        gap = gap or returned_at and cistern.now() - returned_at
        if not returned_at then
          cqueues.sleep(0.15)
          returned_at = cistern.now()
        end
        return gap and {}, "the store timed out"
      end,
    })
    wait_until(function()
      return gap
    end)
    assert.is_true(gap > 0.03)
  end)

  it("get in with a store that makes each user before the server knows it", function()
    local controller, fetches, user = cqueues.new(), 0, nil
    local function make_user()
      fetches = fetches + 1
      local name = role.name .. "_" .. fetches
      controller:wrap(function()
        cqueues.sleep(0.1)
        server:sql(("create role %s login password 'pw'"):format(name))
      end)
      return { user = name, password = "pw" }
    end
    controller:wrap(function()
      local pool = open { credentials = make_user }
      wait_until(function()
        user = pool:query "select current_user::text as name"
        return user
      end)
    end)
    assert(controller:loop())
    assert.matches(role.name .. "_", user[1].name)
  end)

  it("serve a listener's reconnect, a budget and a worker's task", function()
    server:sql("grant create on database postgres to " .. role.name)
    local pool = open {
      url = role.url,
      max_uses = 1,
      budget = { name = "rotating", total = 5 },
      credentials = password_of(role),
    }
    local listener = assert(pool:listen "news")
    role:rotate()
    server:sql(
      ("select pg_terminate_backend(pid) from pg_stat_activity where usename = '%s'"):format(role.name)
    )
    assert.is_true(assert(listener:wait(20)).gap)
    role:rotate()
    local workers = assert(cistern.workers {})
    finally(function()
      workers:close()
    end)
    local refusal = assert(assert(workers:submit("spec.credentials.tasks", "query_twice", pool)):wait(20))
    assert.matches("only where the pool was made", refusal)
    assert.equal(5, pool:stats().fleet.total)
  end)

  it("are fetched again when PgBouncer refuses them", function()
    local users =
      files.write(process.directory("users", process.server_user) .. "/users", '"postgres" "right"\n')
    for _, method in ipairs { "scram-sha-256", "md5" } do
      local bouncer = pgbouncer.start(server, { auth_type = method, auth_file = users })
      local answers =
        { { user = "stranger", password = "right" }, { password = "wrong" }, { password = "right" } }
      local pool = open {
        url = bouncer.url,
        credentials = function()
          return table.remove(answers, 1)
        end,
      }
      assert.equal(1, value(pool, "select 1"))
      assert.same({ 3, 0 }, { pool:stats().credentials_fetches, pool:stats().connect_errors })
      pool:close()
      bouncer:stop()
    end
  end)

  it("can be set, replaced and taken away while the pool runs", function()
    local pool = open { min = 1 }
    local function becomes(name)
      wait_until(function()
        return value(pool, "select current_user::text") == name
      end)
    end
    becomes "postgres"
    for _, user in ipairs { role, kit.role() } do
      assert(pool:configure {
        credentials = function()
          return { user = user.name, password = user.password }
        end,
      })
      becomes(user.name)
    end
    fails("invalid", "min", pool:configure { credentials = false, min = -1 })
    fails(
      "invalid",
      "^credentials must be a function or false, not a string$",
      pool:configure { credentials = "pw" }
    )
    fails("invalid", 'did you mean "credentials"', pool:configure { credential = print })
    assert(pool:configure { credentials = cistern.null })
    becomes "postgres"
    assert.equal(2, pool:stats().credentials_fetches)
    assert.is_nil(cjson.encode(pool:stats()):find "s3cret")
  end)

  it("are fetched afresh in a forked child whose parent's are stale", function()
    local pool = open { url = role.url, credentials = password_of(role) }
    assert.equal(1, value(pool, "select 1"))
    role:rotate()
    local child = process.fork(function()
      assert(value(pool, "select 1") == 1 and pool:stats().credentials_fetches == 1)
    end)
    assert.equal(0, child:wait())
    eventually(function()
      return role:sessions() == pool:stats().total
    end)
  end)
end)
