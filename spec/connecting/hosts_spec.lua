local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local value = pools.value
local primary = postgres.start()
local standby = primary:start_standby()

local PORT = "select inet_server_port()"

local function hosts(parameter, ...)
  local list = {}
  for i, server in ipairs { ... } do
    list[i] = "127.0.0.1:" .. server.port
  end
  return ("postgresql://postgres@%s/postgres?sslmode=disable&%s"):format(table.concat(list, ","), parameter)
end

describe("with several hosts", function()
  local open = pools.opener(primary)

  it("load_balance_hosts is even among those that live", function()
    local dead = { port = process.free_port() }
    -- Each dead host's share used to go to the next in the list, which with these would have seven in eight.
    local url = hosts("load_balance_hosts=random", dead, dead, dead, dead, dead, dead, primary, standby)
    local pool, on_primary = open { url = url, min = 0, max_uses = 1, acquire_timeout = 20 }, 0
    for _ = 1, 200 do
      on_primary = on_primary + (value(pool, PORT) == primary.port and 1 or 0)
    end
    -- Chance passes these bounds once in a hundred million runs.
    assert.is_near(100, on_primary, 40)
  end)

  it("prefer-standby moves back to a standby that returns, and lets a transaction finish", function()
    local url = hosts("target_session_attrs=prefer-standby", primary, standby)
    standby:stop()
    local pool = open { url = url, min = 4, max = 4, limit = 4, acquire_timeout = 20 }
    pools.reach(pool, { idle = 4 })
    local conn = assert(pool:acquire())
    assert(conn:query "begin")
    cistern.sleep(2.2)
    pools.reach(pool, { opened = 4, connect_errors = 0 })
    standby:start()
    eventually(function()
      return standby:sessions() == 3 and primary:sessions() == 1
    end)
    assert.equal(primary.port, value(conn, PORT))
    assert.equal("COMMIT", assert(conn:query "commit").tag)
    conn:release()
    eventually(function()
      return standby:sessions() == 4 and primary:sessions() == 0
    end)
    pools.reach(pool, { opened = 8, errors = 0, connect_errors = 0 })
    assert.equal(4, pool:stats().closed_by.wrong_role)

    standby:stop()
    eventually(function()
      return value(pool, PORT) == primary.port
    end)
    standby:start()
    eventually(function()
      return value(pool, PORT) == standby.port and primary:sessions() == 0
    end)
  end)

  it("prefer-standby stays on the primary until init_sql works on the standby", function()
    primary:sql "create table switch as select 0 as works"
    local url = hosts("target_session_attrs=prefer-standby", standby, primary)
    local init_sql = "select 1 / (works + (not pg_is_in_recovery())::int) from switch"
    standby:stop()
    local pool = open { url = url, min = 3, max = 4, init_sql = init_sql, acquire_timeout = 20 }
    pools.reach(pool, { idle = 3 })
    standby:start()
    eventually(function()
      assert.matches("standby cannot be used", pool:stats().last_error)
    end)
    pools.reach(pool, { idle = 3, closed = 0 })
    assert(pool:configure { min = 4 })
    pools.reach(pool, { idle = 4, closed = 0 })
    assert.equal(primary.port, value(pool, PORT))
    primary:sql "update switch set works = 1"
    eventually(function()
      return standby:sessions() == 4 and primary:sessions() == 0
    end)
  end)

  it("prefer-standby does not wait for a silent standby as long as connect_timeout allows", function()
    local silent = proxies.start(standby)
    finally(function()
      silent:stop()
    end)
    silent:silence()
    local url = hosts("target_session_attrs=prefer-standby&connect_timeout=600", silent, primary)
    assert.equal(primary.port, value(open { url = url, min = 0, acquire_timeout = 20 }, PORT))
  end)

  it("prefer-standby still gets to a standby that is slow to let it in", function()
    local slow = proxies.start(standby, { connect_delay = 2.6 })
    finally(function()
      slow:stop()
    end)
    local url = hosts("target_session_attrs=prefer-standby&connect_timeout=60", slow, primary)
    local pool = open { url = url, min = 1, max = 1, acquire_timeout = 20 }
    assert(pool:wait_ready(20))
    pools.reach(pool, { closed = 1 })
    assert.equal(standby.port, value(pool, PORT))
  end)

  it("prefer-standby leaves a standby that is promoted for one that is not", function()
    local promoted = primary:start_standby()
    finally(function()
      promoted:stop()
    end)
    local url = hosts("target_session_attrs=prefer-standby", promoted, standby)
    standby:stop()
    local pool = open { url = url, min = 2, max = 2, acquire_timeout = 20, connect_timeout = 20 }
    pools.reach(pool, { idle = 2 })
    standby:start()
    assert.equal(2, promoted:sessions())
    promoted:sql "select pg_promote()"
    eventually(function()
      return value(pool, PORT) == standby.port and promoted:sessions() == 0
    end)
  end)

  it("a forked child keeps no descriptor of the look for a standby", function()
    local function bells()
      local count = 0
      for fd in require("lfs").dir "/proc/self/fd" do
        local link = require("lfs").symlinkattributes("/proc/self/fd/" .. fd, "target")
        count = count + (link == "anon_inode:[eventfd]" and 1 or 0)
      end
      return count
    end
    local function in_child()
      local path = process.file("bells", "")
      process
        .fork(function()
          require("spec.support.files").write(path, tostring(bells()))
        end)
        :wait()
      return assert(tonumber(require("spec.support.files").read(path)))
    end
    assert.equal(1, value(open {}, "select 1"))
    local before = in_child()
    local pool = open { url = hosts("target_session_attrs=prefer-standby", primary), min = 2, max = 2 }
    pools.reach(pool, { idle = 2 })
    assert.is_true(bells() > before)
    assert.is_true(in_child() <= before)
  end)

  it("a pool closes while it looks for a standby that is silent", function()
    local silent = proxies.start(standby)
    silent:silence()
    local url = hosts("target_session_attrs=prefer-standby", silent, primary)
    local pool = open { url = url, min = 1, connect_timeout = 2, acquire_timeout = 20 }
    assert(pool:wait_ready(20))
    assert(pool:configure { connect_timeout = 600 })
    eventually(function()
      return silent:stats().open == 0
    end)
    eventually(function()
      return silent:stats().open == 1
    end)
    assert(pool:close())
    eventually(function()
      return silent:stats().open == 0
    end)
    silent:stop()
  end)
end)
