local cistern = require "cistern"
local cjson = require "cjson"
local kit = require "spec.tracing.kit"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local socket = require "socket"

local database = postgres.shared()
database:sql [[
  create table items (n int);
  create sequence tries;
  create type mood as enum ('good');
  create function conflict(times int) returns int language plpgsql as $$ begin
    if nextval('tries') <= times then raise exception using errcode = '40001'; end if;
    return 1;
  end $$]]

local fails, outline = pools.fails, kit.outline

describe("a pool's trace function", function()
  local opener = pools.opener(database)

  local function open(options)
    database:sql "truncate items; alter sequence tries restart"
    local pool = opener(options or { max = 1 })
    return pool, kit.collect(pool)
  end

  -- Runs `body` while the pool's only connection is held for a while longer.
  local function behind_a_holder(pool, body)
    local held = assert(pool:acquire())
    pools.together(body, function()
      pools.reach(pool, { waiting = 1 })
      cistern.sleep(0.03)
      held:release()
    end)
  end

  it("is told the database and the host that libpq takes where none is named", function()
    local url = ("hostaddr=127.0.0.1 port=%d user=nobody_here"):format(database.port)
    local pool, spans = open { url = url, min = 0, acquire_timeout = 0.05 }
    assert.is_nil(pool:query "select 1")
    local span = spans()[1]
    assert.same({ "nobody_here", "127.0.0.1" }, { span.database, span.host })
  end)

  it("gets one span for a query, in the caller's coroutine, after the connection has gone back", function()
    local pool, spans = opener { name = "shop", max = 1 }, {}
    local view = assert(pool:with { client = "cart" })
    assert(pool:wait_ready())
    assert(pool:configure {
      trace = function(span)
        spans[#spans + 1], span.thread, span.busy = span, coroutine.running(), pool:stats().busy
      end,
    })
    local sql, before = "select pg_sleep(0.01), 'a' from generate_series(1, $1)", socket.gettime()
    local thread = coroutine.create(view.query)
    assert.equal(2, #select(2, coroutine.resume(thread, view, sql, 2)))
    local span, after = spans[1], socket.gettime()
    assert.is_true(span.started_at >= before and span.started_at + span.duration <= after + 1e-4)
    assert.is_true(span.duration >= 0.02 + span.wait and span.wait >= 0)
    span.started_at, span.duration, span.wait = nil, nil, nil
    assert.same({
      {
        call = "query",
        sql = sql,
        shape = "select pg_sleep(?), ? from generate_series(?, $1)",
        command = "SELECT",
        client = "cart",
        pool = "shop",
        database = database.database,
        host = database.host,
        port = ("%d"):format(database.port),
        rows = 2,
        returned = 2,
        retries = 0,
        thread = thread,
        busy = 0,
      },
    }, spans)
    assert(pool:configure { trace = false })
    assert(view:query "select 1")
    assert.equal(1, #spans)
  end)

  for _, kind in ipairs { "a pool", "a lease" } do
    it("gets one span for each call on " .. kind .. ", and none for housekeeping", function()
      local pool, taken = open()
      local source = kind == "a pool" and pool or assert(pool:acquire())
      assert(source:prepare "insert into items values ($1)"(1))
      assert(source:script "insert into items values (2); table items")
      assert(source:atomic { { "update items set n = 3 -- all" }, { "select conflict(2)" }, retry = 2 })
      assert(source:batch("insert into items values ($1)", { { 4 }, { 5 }, { 6 } }))
      assert(source:copy_in("copy items from stdin", "7\n8\n"))
      assert(source:copy_out("copy items to stdout", function() end))
      assert(source:query("select 'good'::mood, $1 || ''", "a\\b"))
      for _ in source:stream("select generate_series(1, $1)", 30000) do
      end -- luacheck: ignore 542
      assert(source:stream "select 1"):close()
      if source ~= pool then
        source:release()
      end
      local spans = taken()
      local closed = table.remove(spans)
      assert.same({ "stream", "select 1" }, { closed.call, closed.sql, closed.code })
      assert.same({
        "query [insert into items values ($1)] 1",
        "script [insert into items values (2); table items] 3",
        "atomic [update items set n = 3 -- all; select conflict(2)] 3",
        "batch [insert into items values ($1)] 3",
        "copy_in [copy items from stdin] 2",
        "copy_out [copy items to stdout] 7",
        "query [select 'good'::mood, $1 || ''] 1",
        "stream [select generate_series(1, $1)] 30000",
      }, outline(spans))
      assert.same({ "INSERT" }, { spans[1].command, spans[2].command, spans[3].command })
      assert.equal("update items set n = ?; select conflict(?)", spans[3].shape)
      assert.same({ 2, 2, 1, 3 }, { spans[3].count, spans[3].retries, spans[3].returned, spans[4].count })
    end)
  end

  it("gets a transaction's statements, and then the transaction", function()
    local pool, taken = open()
    local results = {
      pool:transaction({ retry = 1 }, function(tx)
        assert(tx:query "select conflict(1)")
        tx:transaction(function()
          tx:batch("insert into items values ($1)", { { 1 } })
          return false
        end)
        return "done", nil, 3
      end),
    }
    assert.same({ "done", nil, 3 }, results)
    local spans = taken()
    assert.same({
      "  query [begin] 0",
      "  query [select conflict(1)] 0 40001",
      "  query [rollback] 0",
      "  query [begin] 0",
      "  query [select conflict(1)] 1",
      "    query [savepoint cistern_2] 0",
      "    batch [insert into items values ($1)] 1",
      "    query [rollback to cistern_2] 0",
      "    query [release cistern_2] 0",
      "  transaction [transaction] 0 rolled_back",
      "  query [commit] 0",
      "transaction [transaction] 0",
    }, outline(spans))
    assert.equal(spans[#spans], spans[1].parent)
    assert.equal(1, spans[#spans].retries)
  end)

  it("gets the rows that a stream changed, and a failure among those that it skipped", function()
    local pool, taken = open()
    local conn = assert(pool:acquire())
    assert.is_nil(assert(conn:stream "insert into items values (1), (2)"):next())
    assert(conn:stream "select 1 / (20000 - n) from generate_series(1, 20000) n"):close()
    conn:release()
    local spans = taken()
    assert.same({ 2, 0, "INSERT" }, { spans[1].rows, spans[1].returned, spans[1].command, spans[1].code })
    assert.equal("22012", spans[2].code)
  end)

  it("is told of each wait for a connection once", function()
    local pool, taken = open()
    for name, body in pairs {
      query = function()
        assert(pool:query "select 1")
      end,
      described = function()
        assert(pool:query("select $1 || ''", "a\\b"))
      end,
      atomic = function()
        assert(pool:atomic { { "select conflict(1)" }, retry = 1 })
      end,
      batch = function()
        assert(pool:batch("insert into items values ($1)", { { 1 } }))
      end,
      stream = function()
        assert(pool:stream "select 1"):close()
      end,
      transaction = function()
        assert(pool:transaction(function(tx)
          return tx:query "select 1"
        end))
      end,
      lease = function()
        local conn = assert(pool:acquire())
        assert(conn:query "select 1" and conn:query "select 2" and conn:release())
      end,
    } do
      behind_a_holder(pool, body)
      local waits = 0
      for _, span in ipairs(taken()) do
        assert(span.wait == 0 or span.wait > 0.02 and span.duration > span.wait, name)
        waits = waits + (span.wait > 0 and 1 or 0)
      end
      assert.equal(1, waits, name)
    end
  end)

  it("gets failures, also of calls that never had a connection", function()
    local pool, taken = open { max = 1, clients = { guest = { deny = true } } }
    local held, hasty = assert(pool:acquire()), assert(pool:with { acquire_timeout = 0.03 })
    fails("timeout", ".", hasty:query "select 1")
    fails("timeout", ".", hasty:transaction(error))
    fails("timeout", ".", hasty:acquire())
    assert(pool:configure { max_waiting = 0 })
    fails("overloaded", ".", pool:stream "select 2")
    assert(pool:configure { max_waiting = 10 })
    fails(
      "query_timeout",
      ".",
      pool:with({ query_timeout = 0.01 }):query("select pg_sleep(9)", select(2, held:release()))
    )
    fails("invalid", "function", pool:query("select $1", print))
    fails("invalid", "step 1", pool:atomic { 1 })
    fails("invalid", "isolation", pool:transaction({ isolation = "none" }, error))
    assert.is_false(pcall(function()
      for _ in pool:stream "select 1 / (20000 - n) from generate_series(1, 20000) n" do
      end -- luacheck: ignore 542
    end))
    local spans = taken()
    assert.equal("22012", table.remove(spans).code)
    assert.same({
      "query [select 1] 0 timeout",
      "transaction [transaction] 0 timeout",
      "acquire [acquire] 0 timeout",
      "stream [select 2] 0 overloaded",
      "query [select pg_sleep(9)] 0 query_timeout",
      "query [select $1] 0 invalid",
      "atomic [atomic] 0 invalid",
      "transaction [transaction] 0 invalid",
    }, outline(spans))
    for i = 1, 3 do
      assert.is_true(spans[i].wait > 0.02 and spans[i].duration >= spans[i].wait)
    end
  end)

  it("gets a span for a call that raises, whose error is unchanged", function()
    local pool, taken = open()
    local problem = {}
    local _, raised = pcall(pool.transaction, pool, function()
      error(problem)
    end)
    assert.equal(problem, raised)
    assert.same(
      { "  query [begin] 0", "  query [rollback] 0", "transaction [transaction] 0 raised" },
      outline(taken())
    )
  end)

  it("gets each statement's own shape, however many there are", function()
    local pool, taken = open()
    for i = 1, 600 do
      assert(pool:query(("select '%s' as c%d"):format(("x"):rep(i % 2 * 5000), i % 599)))
      assert.equal("select ? as c" .. i % 599, taken()[1].shape)
    end
  end)

  it("sees no parameter, setting, key or message", function()
    local pool, taken = open()
    local view = assert(pool:with { settings = { ["app.tenant"] = "secret" }, key = "secret" })
    fails("22P02", "secret", view:query("select $1::int", "secret"))
    assert(view:atomic { { "select $1", "secret" } })
    assert(view:batch("select $1", { { "secret" } }))
    fails("22P02", "secret", view:copy_in("copy items from stdin", "secret\n"))
    view:transaction(function()
      return nil, "secret", "secret", {}
    end)
    local spans = taken()
    assert.equal(7, #spans)
    assert.not_matches("secret", cjson.encode(spans))
  end)

  it("leaves a failed statement to doom its transaction, and a lease's kind to be its place", function()
    local pool = open()
    local function fail_inside()
      fails(
        "rolled_back",
        "had failed",
        pool:transaction(function(tx)
          tx:query("select $1", print)
        end)
      )
    end
    fail_inside()
    assert(pool:configure { trace = false })
    fail_inside()
    assert.equal(1, #pool:kinds())
    assert.matches("^spans_spec.lua:%d+$", pool:kinds()[1].name)
  end)

  it("gets nothing from a view with trace = false", function()
    local pool, taken = open()
    local quiet = assert(pool:with { trace = false })
    assert(quiet:with({ client = "a" }):transaction(function(tx)
      return tx:query "select 1"
    end))
    assert(quiet:with({ trace = true }):query "select 2")
    assert.same({ "query [select 2] 1" }, outline(taken()))
  end)

  it("may query its own pool, which gives no span, and may wait without hiding others' spans", function()
    local pool, seen = open(), {}
    assert(pool:configure {
      trace = function(span)
        table.insert(seen, span.sql .. " " .. pools.value(pool, "select 7"))
        cistern.sleep(0.005)
      end,
    })
    pools.many(5, function()
      assert.equal(1, pools.value(pool, "select 1"))
    end)
    assert.equal(("select 1 7"):rep(5), table.concat(seen))
    local spans = 0
    assert(pool:configure {
      trace = function()
        spans = spans + 1
        assert(spans > 3 or coroutine.wrap(pools.value)(pool, "select 7"))
      end,
    })
    assert(pool:query "select 1")
    assert(coroutine.wrap(pools.value)(pool, "select 1"))
    assert.equal(2, spans)
  end)

  it("is refused the connection that its caller holds, and does not hang", function()
    local pool, message = open(), nil
    assert(pool:configure {
      trace = function(span)
        if span.sql == "select 1" then
          message = select(2, pool:query "select 2")
        end
      end,
    })
    assert(pool:transaction(function(tx)
      return tx:query "select 1"
    end))
    assert.matches("waits on itself", message)
  end)

  it("changes no result by raising, and is logged once", function()
    local result = process.run(process.lua {
      env = { DATABASE_URL = database.url },
      source = [[
        local pool = assert(require("cistern").pool {
          url = os.getenv "DATABASE_URL", name = "shop", max = 1, trace = function() error("no\nluck", 0) end,
        })
        for i = 1, 20 do
          assert(pool:transaction(function(tx) return tx:query("select $1::int as n", i) end)[1].n == i)
          assert(select(3, pool:query "select 1 / 0") == "22012")
        end
        print((pool:close()))]],
    })
    assert.equal("true\n", result.output)
    assert.equal(
      "cistern: pool 'shop': the trace function failed: no?luck (0 more not shown)\n",
      result.errors
    )
  end)
end)
