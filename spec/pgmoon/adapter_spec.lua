-- Where the adapter differs from pgmoon: leases, pins, failures' codes, and `install`.
local cistern = require "cistern"
local hstore = require "cistern.pgmoon.hstore"
local peers = require "spec.pgmoon.peers"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
database:sql "create table items (n int); create extension hstore"

describe("the pgmoon adapter", function()
  local objects = {}

  after_each(function()
    while objects[1] do
      table.remove(objects):keepalive()
    end
    database:sql "delete from items"
  end)

  local open = pools.opener(database)

  local function connect(config, class)
    local pg = (class or pgmoon.new)(config)
    objects[#objects + 1] = pg
    assert(pg:connect())
    return pg
  end

  local function count()
    return database:number "select count(*) from items"
  end

  it("holds a connection only for a statement, a transaction or session state", function()
    local pool = open { max = 1 }
    local first, second = connect { pool = pool }, connect { pool = pool }
    local function is_pinned(sql)
      assert(first:query(sql))
      second:settimeout(first.state.conn and 20 or 20000)
      return not second:query "select 1" and second:last_error() == "timeout"
    end
    assert.is_false(is_pinned "select 1")
    assert.is_true(is_pinned "begin")
    assert.is_true(is_pinned "set local work_mem = '8MB'")
    assert.is_false(is_pinned "commit")
    assert.is_true(is_pinned "select 1; begin")
    assert.is_false(is_pinned "rollback")
    assert.is_true(is_pinned "set work_mem = '9MB'")
    assert.is_true(is_pinned "select 1")
    assert(first:query "begin; insert into items values (1)")
    first:keepalive()
    second:settimeout(20000)
    assert.not_equal("9MB", second:query("show work_mem")[1].work_mem)
    assert.equal(0, count())
    assert.matches("not connected", select(2, first:query "select 1"), nil)
  end)

  it("lets go after a plain read, and keeps its connection after anything that may leave state", function()
    database:sql [[create table serials (id serial); create view viewed as select 1;
      create function become(t text) returns text language sql as $$ select set_config('app.tenant', t, false) $$]]
    local pool = open()
    for sql, busy in pairs {
      ["select count(*), now() from items where n = 1"] = 0,
      ["select become('acme')"] = 1,
      ["select * from viewed"] = 1,
      ["insert into items values (1)"] = 1,
    } do
      local pg = connect { pool = pool }
      assert(pg:query(sql))
      assert.equal(busy, pool:stats().busy, sql)
      pg:keepalive()
      pools.reach(pool, { busy = 0 })
    end
    pools.many(8, function(n)
      local pg = connect { pool = pool }
      assert(pg:query("select become($1)", "t" .. n))
      local id = pg:query("insert into serials default values returning id")[1].id
      cistern.sleep(0.01)
      local row =
        pg:query("select currval('serials_id_seq') as id, current_setting('app.tenant') as tenant")[1]
      assert.same({ id = id, tenant = "t" .. n }, row)
    end)
  end)

  it("has coroutines take turns on a connection that a write pinned", function()
    local pg = connect { pool = open() }
    assert(pg:query "insert into items values (0)")
    local pid = pg:query("select pg_backend_pid() as p")[1].p
    pools.many(10, function(n)
      assert.same({ n = n, p = pid }, assert(pg:query("select $1::int as n, pg_backend_pid() as p", n))[1])
    end)
  end)

  it("keeps no connection for a PostgresPool's coroutines that only write", function()
    local pg = connect({ pool = open { max = 2 } }, require("cistern.pgmoon.pool").PostgresPool)
    pools.many(15, function(n)
      assert(pg:query("insert into items values ($1)", n))
    end)
    assert.equal(15, count())
  end)

  it("may lie unused after a write, but not in a transaction", function()
    local pool = open { max_hold = 0.2 }
    local idle, open_one = connect { pool = pool }, connect { pool = pool }
    assert(idle:query "insert into items values (1)")
    assert(open_one:query "begin")
    pools.reach(pool, { leaks = 1, busy = 1 })
    assert(idle:query "select 1")
    assert.is_nil(open_one:query "select 1")
  end)

  it("runs no statement of a transaction whose BEGIN failed on a pinned connection", function()
    local name
    local pg = connect {
      pool = open(),
      client = function()
        return name
      end,
    }
    assert(pg:query "insert into items values (1)")
    name = {}
    assert.is_nil(pg:query "begin")
    name = nil
    assert.matches("BEGIN failed", select(2, pg:query "insert into items values (2)"), nil)
    assert(pg:query "rollback")
    assert.equal(1, count())
  end)

  it("never runs the rest of a lost transaction on another connection", function()
    local pg = connect { pool = open() }
    assert(pg:query "begin")
    database:sql(
      ("select pg_terminate_backend(%d, 20000)"):format(pg:query("select pg_backend_pid() p")[1].p)
    )
    for _ = 1, 3 do
      assert.is_nil(pg:query "rollback and chain")
      assert.is_nil(pg:query "insert into items values (1)")
      assert.equal("connection_lost", pg:last_error())
    end
    assert(pg:query "ROLLBACK")
    assert.equal("connection_lost", pgmoon.last_error())
    assert.equal(0, count())
    assert(pg:query "select 1")
    assert.is_nil(pg:last_error() or pgmoon.last_error())
  end)

  it("is cleared by a ROLLBACK that is the first to find its connection lost", function()
    local pg = connect { pool = open() }
    assert(pg:query "begin")
    database:sql(
      ("select pg_terminate_backend(%d, 20000)"):format(pg:query("select pg_backend_pid() p")[1].p)
    )
    pg:query "rollback"
    assert(pg:query "select 1")
  end)

  it("runs no statement of a transaction whose BEGIN got no connection", function()
    local pool = open { max = 1 }
    local pg = connect { pool = pool }
    for begin, ending in pairs {
      BEGIN = "commit",
      ["/* app */ BEGIN"] = "ROLLBACK;",
      ["-- app\nstart transaction isolation level serializable"] = "/* app */ abort -- done",
      ["select $$;$$; begin"] = "start transaction; commit",
    } do
      local holder = assert(pool:acquire())
      pg:settimeout(10)
      assert.is_nil(pg:query(begin))
      holder:release()
      pg:settimeout(20000)
      assert.matches("BEGIN failed", select(2, pg:query "insert into items values (1)"), nil)
      assert.equal("timeout", pg:last_error())
      assert.equal(ending == "commit", not pg:query(ending))
      assert(pg:query "select 1")
    end
    assert.equal(0, count())
    assert.is_nil(pg:query "begin nonsense")
    assert(pg:query "select 1")
  end)

  it("cancels a statement at the timeout, and goes on", function()
    local pg = connect { pool = open { max = 1 } }
    assert(pg:query "begin")
    pg:settimeout(50)
    assert.is_nil(pg:query "select pg_sleep(20)")
    assert.equal("query_timeout", pg:last_error())
    pg:settimeout(20000)
    assert.is_nil(pg:query "insert into items values (1)")
    assert.equal("25P02", pg:last_error())
    assert(pg:query "rollback")
    assert(pg:query "select 1")
  end)

  it("shares one pool between objects with the same settings", function()
    local config = database:address()
    config.pool_size, config.application_name = 3, "it's mine"
    local first, second = connect(config), connect(config)
    local pool = assert(cistern.get "pgmoon")
    assert.equal(3, pool:stats().max)
    assert(first:query "select 1" and second:query "select 1")
    assert.equal(2, pool:stats().queries)
    assert.equal("it's mine", first:query("show application_name")[1].application_name)
    assert.equal(1, #cistern.pools())
    assert(pool:close())
  end)

  it("alters no value", function()
    local pg = connect { pool = open(), convert_null = true }
    pg:setup_hstore()
    local function echo(sql, ...)
      return assert(pg:query("select " .. sql .. " as v", ...))[1].v
    end
    assert.equal("9007199254740993", tostring(echo "9007199254740993"))
    assert.equal("9007199254740993", tostring(echo("array[9007199254740993]")[1]))
    assert.equal("9007199254740993", tostring(echo "9007199254740993::numeric"))
    local document = '{"id": 1874520963100274689, "list": [], "price": 1.50}'
    local encoded = require("cistern.pgmoon.json").encode_json(echo(("'%s'::jsonb"):format(document)))
    assert.equal(document, echo(encoded .. "::jsonb::text"))
    assert.matches("any%(%$1%)", select(2, pg:query("select 'a' in ($1)", cistern.array { "a" })), nil)
    assert.equal(0.1 + 0.2, echo(pg:escape_literal(0.1 + 0.2)))
    assert.equal(123456789012345, echo(pg:escape_literal(123456789012345)))
    assert.equal(math.huge, echo(pg:escape_literal(math.huge)))
    assert.same({ "NULL", pg.NULL }, echo "array['NULL', null]")
    local map = { ['a"\\'] = "\\", b = pg.NULL, c = "NULL" }
    assert.same(map, echo(hstore.encode_hstore(map) .. "::hstore"))
    assert.same(map, echo("$1::hstore", hstore.PostgresHstore(map)))
    assert.equal("\0", echo("$1", cistern.bytea "\0"))
    pg:set_type_deserializer(23, "short", function(text)
      return "int " .. text
    end)
    assert.equal("int 1", echo "1")
  end)

  it("reports a gap in notifications once, and goes on listening", function()
    local pg = connect { pool = open() }
    assert.matches("LISTEN first", select(2, pg:wait_for_notification()), nil)
    assert(pg:query "/* app */ LISTEN Gaps -- why;")
    pg:settimeout(10)
    assert.matches("timeout$", select(2, pg:wait_for_notification()), nil)
    pg:settimeout(20000)
    database:sql [[select pg_terminate_backend(pid) from pg_stat_activity where query = 'listen "gaps"'
      and datname = current_database()]]
    assert.matches("may have been missed", select(2, pg:wait_for_notification()), nil)
    assert(pg:query "notify gaps, 'back'")
    assert.equal("back", pg:wait_for_notification().payload)
  end)

  it("keeps for a first wait what `query` has shown, and from then on gives it to waits alone", function()
    local pg = connect { pool = open() }
    assert(pg:query "listen a")
    assert.equal("one", select(3, pg:query "notify a, 'one'")[1].payload)
    assert.equal("one", pg:wait_for_notification().payload)
    assert.is_nil(select(3, pg:query "notify a, 'two'"))
    assert.equal("two", pg:wait_for_notification().payload)
  end)

  it("tells a program that only polls of a gap, but not inside its transaction", function()
    local pg = connect { pool = open() }
    assert(pg:query "listen polled" and pg:query "begin")
    database:sql [[select pg_terminate_backend(pid, 20000) from pg_stat_activity where query ~ '^(un)?listen '
      and datname = current_database()]]
    assert(
      pg:query "insert into items values (1)"
        and pg:query "insert into items values (2)"
        and pg:query "commit"
    )
    assert.matches("may have been missed", select(2, pg:query "select 1"), nil)
    assert.equal("back", select(3, pg:query "notify polled, 'back'")[1].payload)
  end)

  it("leaves no pooled connection listening", function()
    local pg = connect { pool = open() }
    assert(pg:query "select 1; listen a")
    assert.same({}, (pg:query "select pg_listening_channels()"))
  end)

  it("sends an object by its own text, and never by its address", function()
    local pg = connect { pool = open() }
    local number = require("openssl.bignum").new "123456789012345678901234567890"
    assert.equal("123456789012345678901234567890", pg:query("select $1::numeric::text v", number)[1].v)
    assert.matches("cannot take", select(2, pg:query("select $1", io.stdout)), nil)
    local list = require("cistern.pgmoon.arrays").PostgresArray { "a\\", 'b"' }
    assert.same({ "a\\", 'b"' }, pg:query("select $1 v", list)[1].v)
    list[1] = list
    assert.matches("at most 6 dimensions", select(2, pg:query("select $1", list)), nil)
  end)

  it("gives each coroutine of a PostgresPool its own transaction", function()
    local pg = connect({ pool = open() }, require("cistern.pgmoon.pool").PostgresPool)
    pools.many(4, function(n)
      assert(pg:query "begin")
      assert(pg:query("insert into items values ($1)", n))
      assert(pg:query(n % 2 == 0 and "commit" or "rollback"))
    end)
    assert.equal("{2,4}", database:value "select array_agg(n order by n) from items")
  end)

  it("keeps a cqueues task's transaction in the coroutines under it, and out of other tasks", function()
    local pg = connect({ pool = open() }, require("cistern.pgmoon.pool").PostgresPool)
    assert(pg:query "begin")
    pools.many(4, function(n)
      local function insert(value)
        require("cqueues.auxlib").wrap(function()
          assert(pg:query("insert into items values ($1)", value))
        end)()
      end
      insert(10 * n)
      assert(pg:query "begin")
      insert(n)
      assert(pg:query(n % 2 == 0 and "commit" or "rollback"))
    end)
    assert(pg:query "rollback")
    assert.equal("{2,4,10,20,30,40}", database:value "select array_agg(n order by n) from items")
  end)

  it("keeps apart the transactions of coroutines that take turns under one with settings", function()
    local pg = connect({ pool = open() }, require("cistern.pgmoon.pool").PostgresPool)
    assert(pg:query "set work_mem = '7MB'")
    local function transfer(n, ending)
      return coroutine.wrap(function()
        assert(pg:query "begin" and pg:query("insert into items values ($1)", n))
        coroutine.yield()
        assert(pg:query(ending))
      end)
    end
    local first, second = transfer(1, "rollback"), transfer(2, "commit")
    for _, step in ipairs { first, second, second, first } do
      step()
    end
    assert.equal("{2}", database:value "select array_agg(n) from items")
  end)

  it("gives back the transaction of a PostgresPool's coroutine that is collected", function()
    local pool = open()
    local pg = connect({ pool = pool }, require("cistern.pgmoon.pool").PostgresPool)
    coroutine.wrap(function()
      assert(pg:query "begin")
      coroutine.yield()
    end)()
    for _ = 1, 4 do
      collectgarbage()
    end
    pools.reach(pool, { busy = 0 })
  end)

  it("says so when an object waits for the lock of its caller's other object", function()
    local pool = open()
    local holder, waiter = connect { pool = pool }, connect { pool = pool }
    assert(holder:query "begin; lock table items")
    assert.matches("^timeout: the caller waits on itself", (select(2, waiter:query "table items")))
  end)

  it("keeps the digits of a JSON array's numbers when it is reordered", function()
    local json = require "cistern.pgmoon.json"
    local list = json.decode_json "[[], 12345678901234567890, 1.50]"
    table.insert(list, table.remove(list, 1))
    assert.equal("[12345678901234567890,1.50,[]]", json.encode_json(list, tostring))
  end)

  it("never lets one coroutine of a PostgresPool split another's transaction", function()
    local pg = connect({ pool = open() }, require("cistern.pgmoon.pool").PostgresPool)
    local function interrupted_by(interrupt)
      local transfer = coroutine.wrap(function()
        assert(pg:query "begin" and pg:query "insert into items values (1)")
        coroutine.yield()
        pg:query "insert into items values (2)"
        return pg:query "commit"
      end)
      transfer()
      interrupt()
      return transfer()
    end
    assert.is_nil((interrupted_by(function()
      assert(pg:keepalive() and pg:connect())
    end)))
    assert.equal(0, count())
    assert.is_true((interrupted_by(function()
      assert.same({ nil, "already connected" }, { pg:connect() })
    end)))
    assert.equal(2, count())
  end)

  it("returns the failure of an array element's serializer", function()
    local pg = connect { pool = open() }
    local element = setmetatable({}, {
      pgmoon_serialize = function()
        return nil, "not today"
      end,
    })
    local list = require("cistern.pgmoon.arrays").PostgresArray { { element } }
    assert.matches("param 1: not today", select(2, pg:query("select $1", list)), nil)
  end)
end)

describe("install", function()
  local function run(source, path)
    local prelude = ("package.path = package.path .. %q\nlocal URL = %q\n"):format(
      ";" .. (path or ""),
      database.url
    )
    return process.check(process.lua { source = prelude .. source })
  end

  it("takes pgmoon's names, and names the client of each lease", function()
    local output = run [[
      local pool = assert(require("cistern").pool { url = URL, clients = { guest = { deny = true } } })
      local client = "member"
      assert(require("cistern.pgmoon").install { pool = pool, client = function() return client end })
      assert(require "pgmoon.arrays" == require "cistern.pgmoon.arrays")
      local pg = require("pgmoon").new {}
      assert(pg:connect() and pg:query "select 1")
      client = "guest"
      print(pg:query "select 1", (require("pgmoon").last_error()))
    ]]
    assert.equal("nil\tdenied\n", output)
  end)

  it("gives each lease the key of the moment", function()
    local output = run [[
      local pool = assert(require("cistern").pool { url = URL, max_per_key = 1 })
      local key = "hot"
      local holder = assert(pool:with({ key = key }):acquire())
      assert(require("cistern.pgmoon").install { pool = pool, key = function() return key end })
      local pg = require("pgmoon").new {}
      key = nil
      assert(pg:connect() and pg:query "select 1")
      key = "hot"
      pg:settimeout(10)
      print(select(2, pg:query "select 1"), holder:state())
    ]]
    assert.matches("max_per_key of 1", output)
  end)

  it("refuses bad options, and to follow the real pgmoon", function()
    pools.fails("invalid", "did you mean 'client'", pgmoon.install { clients = "a" })
    pools.fails("invalid", "pool must be", pgmoon.install { pool = {} })
    pools.fails("invalid", "client must be", pgmoon.install { client = 1 })
    assert.matches(
      "loaded already",
      run [[package.loaded.pgmoon = {}; print(require("cistern.pgmoon").install())]]
    )
  end)

  local lapis = peers.path("lapis", "LAPIS_DIR")
  if lapis then
    it("carries Lapis's migrations and models", function()
      local output = run(
        [[
        local pool = assert(require("cistern").pool { url = URL, max = 2 })
        assert(require("cistern.pgmoon").install { pool = pool })
        require "spec.pgmoon.lapis_app"
        require("lapis.db").disconnect()
        print(pool:stats().leaks, pool:stats().busy)
      ]],
        lapis
      )
      assert.equal("0\t0\n", output)
    end)
  end
end)
