local cistern = require "cistern"
local core = require "cistern.core"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local database = postgres.shared()
local fails, value, null = pools.fails, pools.value, cistern.null

local POLICY = process.file("policy.lua", "return function(s) return { max = s.params.max or 7 } end")

-- A value other than the default, for each option that can be read back.
local CHANGED = {
  host = database.host,
  port = database.port,
  database = database.database,
  user = database.user,
  tls_optional = true,
  init_sql = "select 1",
  min = 1,
  max = 3,
  limit = 5,
  max_waiting = 9,
  max_uses = 9,
  acquire_timeout = 19,
  query_timeout = false,
  connect_timeout = 19,
  idle_timeout = 9,
  max_lifetime = 900,
  check_after = 9,
  max_hold = 9,
  leak_after = 9,
  warn_at = 0.5,
  reclaim_after = 9,
  slow_query = 9,
  statement_cache = 9,
  statement_cache_size = 900,
  statement_idle = 9,
  pipeline = 9,
  max_result_size = 90000,
  reset = "always",
}

local function settings_of(pool)
  local configured, found = core.configured(pool.handle), {}
  for name in pairs(CHANGED) do
    found[name] = configured:get(name)
  end
  found.total, found.policy = configured:get "budget.total", pool:stats().policy
  return found
end

local function with(base, more)
  local all = {}
  for _, layer in ipairs { base, more } do
    for name, given in pairs(layer) do
      all[name] = given
    end
  end
  return all
end

local function yields_to_luv(pool)
  local thread = coroutine.create(function()
    return pool:query "select pg_sleep(0.01)"
  end)
  assert(coroutine.resume(thread))
  local yielded = coroutine.status(thread) == "suspended"
  while coroutine.status(thread) ~= "dead" do
    require("luv").run "once"
  end
  return yielded
end

describe("configure can clear", function()
  local open = pools.opener(database)

  it("every option, back to its default", function()
    local pool = open()
    local defaults = settings_of(pool)
    for name, changed in pairs(CHANGED) do
      assert(pool:configure { [name] = changed })
      assert.are_not.equal(defaults[name], settings_of(pool)[name], name)
      assert(pool:configure { [name] = null })
      assert.same(defaults, settings_of(pool), name)
    end
    assert(pool:configure { limit = 20 })
    assert(pool:configure { limit = null, max = 100 })
    assert.equal(100, pool:stats().limit)
    fails("invalid", "name cannot", pool:configure { name = null })
    fails("invalid", 'did you mean "max"', pool:configure { mxa = null })
  end)

  for name, off in pairs { ["false"] = false, ['""'] = "", null = null } do
    it("init_sql with " .. name .. ", and every connection is renewed", function()
      local pool = open { init_sql = "set application_name = initialised", min = 3, max = 3 }
      pools.reach(pool, { idle = 3 })
      local held = assert(pool:acquire())
      assert(pool:configure { init_sql = off })
      eventually(function()
        return database:sessions "application_name = 'initialised'" == 1
      end)
      assert.equal("initialised", value(held, "show application_name"))
      held:release()
      pools.reach(pool, { idle = 3, opened = 6 })
      assert.equal(0, database:sessions "application_name = 'initialised'")
    end)

    it("the parts of an address with " .. name .. ", so that the URL's count", function()
      local detour = proxies.start(database)
      local pool = open { port = detour.port, database = "postgres", password = "x", min = 1, max = 1 }
      assert.equal("postgres", value(pool, "select current_database()"))
      assert.equal(1, detour:stats().open)
      assert(pool:configure {
        url = database.url,
        port = off,
        database = off,
        host = off,
        user = off,
        password = off,
      })
      eventually(function()
        return detour:stats().open == 0
      end)
      assert.equal(database.database, value(pool, "select current_database()"))
      detour:stop()
    end)
  end

  it("the URL, so that the parts alone count", function()
    local pool =
      open(with(database:address(), { url = database.url .. "?application_name=named", name = "own" }))
    assert.equal("named", value(pool, "show application_name"))
    assert(pool:configure { url = false })
    eventually(function()
      return value(pool, "show application_name") == "own"
    end)
  end)

  it("types, in the views that add to them too", function()
    local pool = open { types = { numeric = tonumber } }
    local view = pool:with { types = { int4 = "text" } }
    local function read()
      local row = assert(view:query "select 1.5 as price, array[2.5] as prices, 1 as n")[1]
      return { value(pool, "select 1.5"), row.price, row.prices[1], row.n }
    end
    for _, off in ipairs { false, null, {} } do
      assert.same({ 1.5, 1.5, 2.5, "1" }, read())
      assert(pool:configure { types = off })
      assert.same({ "1.5", "1.5", "2.5", "1" }, read())
      assert(pool:configure { types = { numeric = tonumber } })
    end
  end)

  it("client rules", function()
    local pool = open()
    for _, off in ipairs { false, null, {} } do
      assert(pool:configure { clients = { bots = { deny = true } } })
      fails("denied", "bots", pool:with({ client = "bots" }):query "select 1")
      assert(pool:configure { clients = off })
      assert(pool:with({ client = "bots" }):query "select 1")
    end
  end)

  it("a budget, with its total", function()
    local pool = open()
    for _, off in ipairs { false, null } do
      assert(pool:configure { budget = { name = "all", total = 9 } })
      eventually(function()
        return pool:stats().fleet.total == 9
      end)
      assert(pool:configure { budget = off })
      eventually(function()
        return not pool:stats().fleet
      end)
      fails("invalid", "needs a name", pool:configure { budget = { total = 5 } })
      fails("invalid", "needs a total", pool:configure { budget = { name = "other" } })
    end
  end)

  it("a policy and its options", function()
    local pool = open {
      policy = POLICY,
      policy_interval = 0.01,
      policy_params = { max = 5 },
      dry_run = true,
      on_bad_policy = "fallback",
    }
    assert(pool:configure { dry_run = null })
    pools.reach(pool, { max = 5 })
    assert(pool:configure { policy_params = null, on_bad_policy = null, workers = null })
    pools.reach(pool, { max = 7 })
    fails("invalid", "policy", pool:configure { policy = POLICY .. ".missing" })
    assert(pool:configure { policy_interval = null })
    eventually(function()
      return pool:stats().policy_interval >= 0.25
    end)
    assert(pool:configure { policy = null })
    pools.reach(pool, { max = 10 })
    assert.is_nil(pool:stats().policy)
  end)

  it("the loop", function()
    local pool = open()
    for _, off in ipairs { "auto", false, null } do
      assert(pool:configure { loop = "luv" })
      assert.is_true(yields_to_luv(pool))
      assert(pool:configure { loop = off })
      assert.is_false(yields_to_luv(pool))
    end
  end)

  it("a worker pool's options, back to its preset's", function()
    local changed = {
      min = 1,
      max = 3,
      limit = 5,
      queue = 9,
      keep_alive = 9,
      submit_timeout = 9,
      order = "lifo",
      on_full = "wait",
    }
    local cleared = {}
    for name in pairs(changed) do
      cleared[name] = null
    end
    for _, preset in ipairs { null, "cached", "fixed" } do
      local workers = assert(cistern.workers { preset = preset })
      local defaults, stats = workers.settings, workers:stats()
      assert(workers:configure(changed))
      assert.equal(3, workers:stats().max)
      fails("invalid", "min", workers:configure { queue = null, min = 4, max = 2 })
      assert.equal(9, workers:stats().queue)
      assert(workers:configure(cleared))
      assert.same(defaults, workers.settings)
      assert.same({ stats.min, stats.max }, { workers:stats().min, workers:stats().max })
      fails("invalid", "name cannot", workers:configure { name = null })
      assert(workers:close())
    end
  end)
end)

describe("a refusal changes nothing", function()
  local open = pools.opener(database)

  local GOOD = with(CHANGED, {
    loop = "luv",
    types = { numeric = tonumber },
    clients = { bots = { deny = true } },
    budget = { name = "refused", total = 9 },
    policy = POLICY,
    database = "postgres",
  })
  local BAD = {
    { min = 5, max = 2 },
    { max = "many" },
    { nonsense = 1 },
    { url = database.url .. "?connection_limit=1" },
    { port = "none" },
    { types = { numeric = 1 } },
    { clients = { bots = { reserve = 99 } } },
    { budget = { name = "refused" } },
    { policy = POLICY .. ".missing" },
    { policy = ("/long"):rep(1000), on_bad_policy = "fallback" },
    { policy_params = 1 },
    { loop = "epoll" },
    { name = "taken" },
  }

  local function check_untouched(pool, settings)
    assert.same(settings, settings_of(pool))
    assert.is_false(yields_to_luv(pool))
    assert.equal("1.5", value(pool:with { client = "bots" }, "select 1.5"))
    assert.equal(database.database, value(pool, "select current_database()"))
    assert.same({ 1, 0 }, { pool:stats().opened, pool:stats().resizes })
  end

  it("in configure, whichever step refuses", function()
    local pool = open { min = 0, max = 1, acquire_timeout = 20 }
    local settings = settings_of(pool)
    for _, bad in ipairs(BAD) do
      assert.equal("table", type(fails("invalid", "", pool:configure(with(GOOD, bad)))))
      check_untouched(pool, settings)
    end
    assert(pool:configure(with(GOOD, { database = null, budget = false, loop = "auto" })))
  end)

  it("in a closed pool", function()
    local closed, pool = open(), open()
    assert(closed:close())
    fails("closed", "closed", closed:configure(GOOD))
    fails("closed", "closed", closed:configure { loop = "luv" })
    assert.is_false(yields_to_luv(pool))
  end)

  it("in cistern.pool", function()
    local pool = open { name = "taken", min = 0, max = 1, acquire_timeout = 20 }
    local settings = settings_of(pool)
    for _, bad in ipairs(BAD) do
      fails("invalid", "", cistern.pool(with(GOOD, bad)))
      check_untouched(pool, settings)
      assert.same({ pool }, cistern.pools())
    end
  end)
end)

describe("a configure that is repeated faster than a connect takes", function()
  local open = pools.opener(database)

  it("moves the pool all the same", function()
    local line = proxies.start(database)
    finally(function()
      line:stop()
    end)
    local pool = open { url = line.url, min = 1 }
    pools.reach(pool, { idle = 1 })
    line:set { connect_delay = 0.3 }
    eventually(function() -- at least every 20 ms
      assert(pool:configure { database = "postgres" })
      assert.equal("postgres", value(pool, "select current_database()"))
    end, { sleep = cistern.sleep })
  end)
end)
