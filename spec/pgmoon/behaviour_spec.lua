-- What the adapter shares with pgmoon. Where pgmoon is found, the same tests run on it.
local cistern = require "cistern"
local cjson = require "cjson"
local peers = require "spec.pgmoon.peers"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
database:sql "create extension hstore"

local function behaves(module)
  local pgmoon, arrays = require(module), require(module .. ".arrays")
  local json, hstore = require(module .. ".json"), require(module .. ".hstore")
  local pg

  before_each(function()
    database:sql [[set client_min_messages = warning;
      drop table if exists items, copies; create table items (id serial primary key, name text)]]
    pg = pgmoon.new(database:address())
    assert.is_true(pg:connect())
  end)

  after_each(function()
    assert.truthy(pg:disconnect())
  end)

  local function row(...)
    return assert(pg:query(...))[1]
  end

  it("shapes a result by its statement", function()
    for _, case in ipairs {
      { "insert into items (name) values ('a')", { affected_rows = 1 } },
      { "insert into items (name) values (null) returning id", { { id = 2 }, affected_rows = 1 } },
      { "select * from items order by id", { { id = 1, name = "a" }, { id = 2 } } },
      { "select 1 where false", {} },
      { "select", { {} } },
      { "select 1 as a;;", { { a = 1 } } },
      { "update items set name = 'b' where false", { affected_rows = 0 } },
      { "update items set name = 'b' where false returning id", {} },
      { "create table copies as select 1", { affected_rows = 1 } },
      { "truncate copies", true },
      { "show standard_conforming_strings", { { standard_conforming_strings = "on" } } },
      { "begin", true },
      { "declare c cursor for select id from items", true },
      { "fetch 1 from c", { { id = 1 }, affected_rows = 1 } },
      { "commit", true },
    } do
      assert.same({ case[2], 1 }, { pg:query(case[1]) }, case[1])
    end
    assert.same({ nil, 0 }, { pg:query "" })
    assert.is_nil(getmetatable((pg:query "select 1")))
  end)

  it("lets a NULL replace a column of the same name only under convert_null", function()
    assert.same({ a = 1 }, row "select 1 as a, null as a")
    pg.convert_null = true
    assert.same({ a = pg.NULL }, row "select 1 as a, null as a")
  end)

  it("lists the results of several statements, and those before a failure", function()
    assert.same(
      { { { { a = 1 } }, true, { affected_rows = 0 } }, 3 },
      { pg:query "select 1 as a; truncate items; delete from items" }
    )
    local failure = "ERROR: division by zero"
    assert.same({ nil, failure, { { a = 1 } }, 1 }, { pg:query "select 1 as a; select 1/0" })
    assert.same({ nil, failure, { true, { {} } }, 2 }, { pg:query "truncate items; select; select 1/0" })
    assert.same({ nil, failure, nil, 0 }, { pg:query("select 1/$1", 0) })
  end)

  it("words errors and notices", function()
    assert.equal('ERROR: column "nope" does not exist (8)', (select(2, pg:query "select nope")))
    assert.equal(
      'ERROR: duplicate key value violates unique constraint "items_pkey"\nKey (id)=(1) already exists.',
      (select(2, pg:query "insert into items values (1), (1)"))
    )
    local notices =
      { 'NOTICE: table "a" does not exist, skipping', 'NOTICE: table "b" does not exist, skipping' }
    assert.same({ true, 1, nil, notices }, { pg:query "drop table if exists a, b" })
    assert.same(
      { nil, "ERROR: boom", nil, 0, nil, { "NOTICE: x\ny" } },
      { pg:query "do $$ begin raise notice 'x' using detail = 'y'; raise 'boom'; end $$" }
    )
  end)

  it("converts the same types", function()
    assert.same(
      {
        n = 1.5,
        f = 2,
        big = 2 ^ 40,
        b = false,
        y = "\0\255",
        j = { a = cjson.null },
        o = "1",
        d = "2020-01-02",
      },
      row [[select 1.50::numeric n, 2::float8 f, 1::int8 << 40 big, false b, '\x00ff'::bytea y,
        '{"a":null}'::jsonb j, 1::oid o, '2020-01-02'::date d]]
    )
    local found = row [=[select array[1, null] a, array['a "b"', '\'] t, array[[1.5], [2]] m, array[true] b,
      '{}'::int[] e, array['{"a":1}'::json] j, array['2020-01-02'::date] d, array['::1'::inet] i]=]
    assert.same({
      a = { 1, pg.NULL },
      t = { 'a "b"', "\\" },
      m = { { 1.5 }, { 2 } },
      b = { true },
      e = {},
      j = { { a = 1 } },
      d = "{2020-01-02}",
      i = { "::1" },
    }, found)
    assert.equal(pg.NULL, found.a[2])
    assert.equal(arrays.PostgresArray.__base, getmetatable(found.a))
  end)

  it("shows NULL on request, as the object's own value", function()
    pg.convert_null, pg.NULL = true, cjson.null
    assert.same(
      { a = cjson.null, b = false, c = { cjson.null } },
      row "select null a, false b, '{null}'::int[] c"
    )
    assert.same({ a = true }, row("select $1::int is null a", cjson.null))
    assert.equal("NULL", pg:escape_literal(cjson.null))
  end)

  it("gives parameters their types", function()
    assert.same(
      { a = 1.5, b = "x", c = true },
      row("select $1 a, $2 b, $3 c, $4 d, $5 e", 1.5, "x", true, pg.NULL, nil)
    )
    for _ = 1, 3 do -- through the statement cache too
      assert.same({ a = { k = 1 } }, row("select jsonb_build_object('k', $1) a", 1))
      assert.same({ a = { k = "1" } }, row("select jsonb_build_object('k', $1) a", "1"))
    end
    assert.same({ a = { 1, 2 } }, row("select $1 a", arrays.PostgresArray { 1, 2 }))
    assert.same({ a = { 'a"', pg.NULL } }, row("select $1 a", arrays.PostgresArray { 'a"', pg.NULL }))
    assert.same({ a = {} }, row("select $1::int[] a", arrays.PostgresArray {}))
    local function custom(number, text)
      return setmetatable({}, {
        pgmoon_serialize = function()
          return number, text
        end,
      })
    end
    assert.same({ a = { k = 1 } }, row("select $1 a", custom(114, '{"k":1}')))
    assert.same({ nil, "pgmoon: param 1: no" }, { pg:query("select $1", custom(nil, "no")) })
    assert.matches("param 1: table does not implement", select(2, pg:query("select $1", {})), nil)
  end)

  it("escapes and encodes", function()
    for value, text in pairs { [5.5] = "5.5", ["a'\\"] = "'a''\\'", [true] = "TRUE", [pg.NULL] = "NULL" } do
      assert.equal(text, pg:escape_literal(value))
    end
    assert.error_matches(function()
      pg:escape_literal {}
    end, "don't know how to escape")
    assert.equal('"a""b"', pg:escape_identifier 'a"b')
    assert.equal("ARRAY[]", arrays.encode_array {})
    assert.equal("ARRAY[[1,2],['a',TRUE]]", arrays.encode_array { { 1, 2 }, { "a", true } })
    assert.same({ 1, pg.NULL }, arrays.decode_array("{1,NULL}", tonumber))
    assert.equal([['{"a":"''"}']], json.encode_json { a = "'" })
    assert.same({ a = 1 }, json.decode_json '{"a":1}')
    assert.same({ a = "\0'\\\255" }, row("select " .. pg:encode_bytea "\0'\\\255" .. "::bytea a"))
    assert.equal("\0\255", pg:decode_bytea "\\x00ff")
  end)

  it("reads hstore, and types of the user's choice", function()
    local query = "select " .. hstore.encode_hstore { a = "it's" } .. "::hstore h"
    assert.same({ a = "it's" }, hstore.decode_hstore(row(query).h))
    pg:setup_hstore()
    assert.same({ h = { a = "it's" } }, row(query))
    pg:set_type_deserializer(20, "marked", function(owner, text, name)
      return owner == pg and name .. text
    end)
    pg:set_type_deserializer(701, "marked")
    assert.same({ a = "marked1", b = "marked2", c = 3 }, row "select 1::int8 a, 2::float8 b, 3 c")
    local other = pgmoon.new(database:address())
    assert(other:connect())
    assert.same({ { a = 1 } }, (other:query "select 1::int8 a"))
    other:disconnect()
  end)

  it("keeps a transaction and a session", function()
    assert(pg:query "begin")
    assert(pg:query("insert into items (name) values ($1)", "a"))
    assert.equal(0, database:number "select count(*) from items")
    assert.is_nil(pg:query "select 1/0")
    assert.matches("current transaction is aborted", select(2, pg:query "select 1"), nil)
    assert.is_true((pg:query "commit"))
    assert.equal(0, database:number "select count(*) from items")
    assert(pg:query "set timezone = 'Asia/Tokyo'")
    assert(pg:query "create temp table scratch (n int)")
    assert.same(
      { zone = "Asia/Tokyo", n = 0 },
      row "select current_setting('timezone') zone, count(*) n from scratch"
    )
  end)

  it("waits for notifications", function()
    assert.same({ { true, true }, 2 }, { pg:query 'LISTEN Orders; listen "A""b";' })
    database:sql [[notify orders, 'one'; notify "A""b"]]
    local found = assert(pg:wait_for_notification())
    assert.same(
      { operation = "notification", channel = "orders", payload = "one", pid = found.pid + 0 },
      found
    )
    assert.equal('A"b', pg:wait_for_notification().channel)
    assert.same({ true, 1 }, { pg:query "unlisten orders" })
    database:sql [[notify orders, 'two'; notify "A""b", 'three']]
    assert.equal("three", pg:wait_for_notification().payload)
  end)

  it("returns notifications from `query` too", function()
    assert.same({ { { { a = 1 } }, true }, 2 }, { pg:query "select 1 a; listen polled" })
    for n = 1, 5 do
      database:sql(("notify polled, '%d'"):format(n))
      local found = select(3, pg:query "select 1")
      assert.same(
        { { operation = "notification", channel = "polled", payload = "" .. n, pid = found[1].pid } },
        found
      )
    end
    assert.is_nil(select(3, pg:query "select 1"))
  end)

  it("hears a channel that a function joined", function()
    assert(pg:query "do $$ begin execute 'listen joined'; end $$")
    pg:settimeout(20)
    assert.same({ nil, "receive_message: failed to get type: timeout" }, { pg:wait_for_notification() })
    pg:settimeout(20000)
    database:sql "notify joined, 'heard'"
    assert.equal("heard", pg:wait_for_notification().payload)
  end)

  it("polls with a timeout of 0, and waits out a timeout with no channel", function()
    local timeout = { nil, "receive_message: failed to get type: timeout" }
    pg:settimeout(10)
    assert.same(timeout, { pg:wait_for_notification() })
    pg:settimeout(20000)
    assert(pg:query "listen quiet")
    pg:settimeout(0)
    assert.same(timeout, { pg:wait_for_notification() })
  end)

  it("stops listening at DISCARD ALL", function()
    assert(pg:query "listen discarded" and pg:query "discard all")
    assert.same({ true, 1 }, { pg:query "notify discarded" })
  end)

  it("keeps the backend whose pid it has asked for", function()
    local other = pgmoon.new(database:address())
    assert(other:connect())
    for _ = 1, 3 do
      row "select pg_backend_pid() as pid"
    end
    local pid = row("select pg_backend_pid() as pid").pid
    assert(pg:query "select 1" and other:query "begin")
    assert.not_equal(pid, other:query("select pg_backend_pid() as pid")[1].pid)
    assert.equal(pid, row("select pg_backend_pid() as pid").pid)
    other:disconnect()
  end)

  it("gives the notices of a read, however often it has run", function()
    assert(pg:query "create table long_names (n int)")
    for _ = 1, 6 do
      local notices = select(4, pg:query("select n as " .. ("a"):rep(70) .. " from long_names"))
      assert.matches("will be truncated", notices[1])
    end
  end)

  it("answers a repeated read from the cache as it would from its text", function()
    assert(
      pg:query [[create table shelf (id int8, name text, price numeric, day date);
      insert into shelf values (1, 'a', 1.0, '2026-01-02'), (5000000000, '', 2, null), (3, 'it''s', 3.5, null)]]
    )
    local pool = assert(require("cistern").pool { url = database.url, max = 1 })
    finally(function()
      pool:close()
    end)
    local function outcome(sql, in_transaction)
      local object = pgmoon.new { pool = pool }
      assert(object:connect() and (not in_transaction or object:query "begin; select"))
      local found = { object:query(sql) }
      object:keepalive()
      return found
    end
    for condition, values in pairs {
      ['"id" = %s LIMIT 1'] = {
        1,
        3,
        "5000000000",
        "99999999999999999999",
        "1.0",
        "-1",
        "'3'",
        "'x'",
        "1 + 2",
      },
      ['"name" = %s'] = { "'a'", "''", "'it''s'", "'it'\n'''s'", "E'a'", "'a' || ''", "$$a$$", 1, "'\255'" },
      ["(price = %s) or id = 3 order by 1"] = { 1, 2, "3.5", "'2'" },
      ["day = %s"] = { "'2026-01-02'", "'today'", "'02/30/2026'" },
      ["id = %s and 1 / (id - 3) = 0"] = { 1, 3 },
    } do
      for number, value in ipairs(values) do
        -- A shape that has failed is left alone for a time, so each value has a new one, which starts well.
        local sql = ("select *, 'id = 1' as text%d from shelf where %s"):format(number, condition)
        outcome(sql:format(values[1]))
        sql = sql:format(value)
        local found = { outcome(sql), outcome(sql), outcome(sql) }
        local expected = outcome(sql, true)
        assert.same({ sql, { expected, expected, expected } }, { sql, found })
      end
    end
    local hits = pool:stats().cache_hits
    for id = 1, 100 do
      assert.equal(id == 1 and 1 or 0, #outcome("select id from shelf where price < 2 and id = " .. id)[1])
    end
    assert.is_true(pool:stats().cache_hits > hits)
  end)

  it("gives a notice of the parse, whatever went before the statement", function()
    assert(pg:query "create table parsed (n int)" and pg:keepalive())
    for _, sql in ipairs { "select null::timestamp(7)", "update parsed set n = 1 where null::time(7) is null" } do
      for _ = 1, 3 do
        assert(pg:connect())
        assert.equal(1, #(select(4, pg:query(sql)) or {}), sql)
        assert(pg:keepalive())
      end
    end
  end)

  it("gives every notice", function()
    local notices =
      select(4, pg:query "do $$ begin for n in 1..500 loop raise notice '%', n; end loop; end $$")
    assert.same({ 500, "NOTICE: 1", "NOTICE: 500" }, { #notices, notices[1], notices[500] })
  end)

  it("words a timeout, a lost connection and a refused statement", function()
    assert.equal("invalid null byte in query", (select(2, pg:query "select '\0'")))
    assert.matches("^ERROR: bind message supplies 0", select(2, pg:extended_query "select $1"), nil)
    local failure = select(2, pg:query "select pg_terminate_backend(pg_backend_pid())")
    assert.equal("receive_message: failed to get type: closed", failure)
    pg = pgmoon.new(database:address())
    assert(pg:connect() and pg:query "begin")
    pg:settimeout(20)
    assert.equal("receive_message: failed to get type: timeout", (select(2, pg:query "select pg_sleep(2)")))
  end)

  it("applies a timeout to each silence, and not to a reply that keeps coming", function()
    pg:settimeout(1500)
    assert.equal(
      200,
      #assert(pg:query "select repeat('x', 9000), pg_sleep(0.01) from generate_series(1, 200)")
    )
  end)

  it("writes an array as text", function()
    local function written(list)
      return { arrays.PostgresArray.__base.pgmoon_serialize(arrays.PostgresArray(list), pg) }
    end
    assert.same({ 1231, "{NULL,2.5}" }, written { pg.NULL, 2.5 })
    assert.same({ 1000, "{t,f}" }, written { true, false })
    assert.same({ 1009, '{"NULL","a\\""}' }, written { "NULL", 'a"' })
    assert.same({ 0, "{{1},{2}}" }, written { arrays.PostgresArray { 1 }, arrays.PostgresArray { 2 } })
    assert.same({ 'a, "b' }, arrays.decode_array '{"a, \\"b"}')
    assert.has_error(function()
      arrays.decode_array "{1, 2}"
    end)
  end)

  it("writes a list with holes as lua-cjson does", function()
    assert.equal("'[1,null,3]'", json.encode_json { [1] = 1, [3] = 3 })
  end)

  it("follows its tables of serializers and types, whenever they change", function()
    assert.matches("operator does not exist", select(2, pg:query("select 1 = $1", "1")), nil)
    pg.type_serializers = {
      string = function(_, text)
        return 0, text
      end,
    }
    assert.same({ a = true }, row("select 1 = $1 a", "1"))
    pg:set_type_deserializer(20, "string")
    assert.same({ a = "1", b = 2 }, row "select 1::int8 a, 2 b")
    pg.PG_TYPES[23] = "string"
    assert.same({ a = "1", b = "2" }, row "select 1::int8 a, 2 b")
  end)

  it("shows its configuration and its socket, and can be extended", function()
    local blank = pgmoon.new { database = "shop" }
    assert.same(
      { "shop", "127.0.0.1", "5432" },
      { blank.config.database, blank.config.host, blank.config.port }
    )
    assert.same({ "luasocket", 0, false }, { pg.sock_type, pg.sock:getreusedtimes(), pg.busy })
    local child = setmetatable({}, { __index = pgmoon.Postgres.__base })
    pgmoon.Postgres.__init(child, database:address())
    assert(child:connect())
    assert.same({ { a = 1 } }, (child:query "select 1 a"))
    assert.equal(pgmoon.Postgres, child.__class)
    child:disconnect()
  end)

  it("keeps a pool's transaction and settings in a coroutine under the one that made them", function()
    local pool = require(module .. ".pool").PostgresPool(database:address())
    assert(pool:connect() and pool:query "set work_mem = '7MB'")
    local function under(sql)
      return coroutine.wrap(function()
        return assert(pool:query(sql))
      end)()
    end
    assert.equal("7MB", under("show work_mem")[1].work_mem)
    assert(pool:query "begin")
    under "insert into items default values"
    assert.equal(1, #under "table items")
    assert(pool:query "rollback" and pool:disconnect())
    assert.equal(0, row("select count(*) from items").count)
  end)

  it("fails a transaction over a parameter with a zero byte, as far as its savepoint", function()
    local insert = "insert into items (name) values ($1)"
    assert(pg:query "begin" and pg:query(insert, "lost"))
    assert.is_nil((pg:query(insert, "a\0b")))
    pg:query "commit"
    assert(pg:query "begin" and pg:query(insert, "kept") and pg:query "savepoint s")
    assert.is_nil((pg:query(insert, "a\0b")))
    assert(pg:query "rollback to s")
    assert.equal("invalid null byte in query", (select(2, pg:query "select '\0'")))
    assert(pg:query "commit")
    assert.same({ { name = "kept" } }, (pg:query "select name from items"))
  end)

  it("goes on in the transaction that follows a failed one's COMMIT AND CHAIN", function()
    assert(pg:query "begin" and not pg:query "select 1 / 0" and pg:query "commit and chain")
    assert(pg:query "insert into items default values" and pg:query "rollback")
    assert.equal(0, row("select count(*) from items").count)
  end)

  it("writes a JSON array that has been given a key as an object", function()
    for text, wanted in pairs { ["[]"] = { colour = "red" }, ["[7]"] = { ["1"] = 7, colour = "red" } } do
      local value = row("select $1::jsonb as value", text).value
      value.colour = "red"
      assert.same(wanted, cjson.decode(json.encode_json(value, tostring)))
      assert.same(wanted, cjson.decode(cjson.encode(value)))
    end
  end)

  it("puts a NULL of false in arrays", function()
    pg.NULL = false
    assert.same({ 1, false }, row("select array[1, null] as list").list)
  end)

  it("has a pool class", function()
    local pool = require(module .. ".pool").PostgresPool(database:address())
    assert.same({ nil, "not connected" }, { pool:query "select 1" })
    assert.is_true(pool:connect())
    assert.same({ nil, "already connected" }, { pool:connect() })
    assert.error_matches(function()
      pool:wait_for_notification()
    end, "can't use wait for notification with pool")
    assert.same({ { { a = 1 } }, 1 }, { pool:query("select $1 a", 1) })
    assert.is_true(pool:pool_size() >= 1)
    assert.is_true(pool:disconnect())
    assert.equal(0, pool:pool_size())
  end)
end

describe("cistern.pgmoon", function()
  behaves "cistern.pgmoon"

  teardown(function()
    assert(cistern.get("pgmoon"):close { timeout = 5 })
  end)
end)

local path = peers.path("pgmoon", "PGMOON_DIR")
if path then
  package.path = path .. ";" .. package.path
  describe("pgmoon itself", function()
    behaves "pgmoon"
  end)
end
