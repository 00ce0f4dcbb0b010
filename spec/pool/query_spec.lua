local cistern = require "cistern"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local unpack = table.unpack or unpack

describe("a query", function()
  local open = pools.opener(database)

  it("gives rows by column name, with its other fields hidden", function()
    local rows =
      assert(open():query("select n, null::text as none, $1 as word from generate_series(1, 2) n", "a'b"))
    assert.same({ { n = 1, word = "a'b" }, { n = 2, word = "a'b" } }, rows)
    assert.same({ "n", "none", "word" }, rows.columns)
    assert.equal(2, rows.affected)
    assert.equal("SELECT 2", rows.tag)
    assert.same({ { n = 1, word = "a'b" }, { n = 2, word = "a'b" } }, cjson.decode(cjson.encode(rows)))
  end)

  it("does not let one result's columns change another's", function()
    local pool = open()
    table.remove(assert(pool:query "select 1 as a").columns)
    assert.same({ "a" }, assert(pool:query "select 1 as a").columns)
  end)

  it("counts the rows that it changed", function()
    local pool = open()
    assert(pool:query "create table counted (n int)")
    local result = assert(pool:query "insert into counted select generate_series(1, 3)")
    assert.same({ 0, 3 }, { #result, result.affected })
    assert.equal(0, assert(pool:query "").affected)
  end)

  it("gives rows as lists, for columns with the same name", function()
    local rows = assert(open():with({ rows = "array" }):query "select 1 as a, null as a, 'x' as a")
    assert.same({ { 1, cistern.null, "x" } }, rows)
    assert.same({ "a", "a", "a" }, rows.columns)
  end)

  it("keeps the last of columns with the same name, a NULL too", function()
    assert.same({ { b = 4 } }, open():query "select 1 as a, null as a, 3 as b, 4 as b")
  end)

  it("fails with the server's SQLSTATE and fields", function()
    local pool = open()
    assert(
      pool:script "create table tags (name text constraint one_name unique); insert into tags values ('a')"
    )
    local details = fails("23505", "duplicate key", pool:query("insert into tags values ($1)", "a"))
    assert.same(
      { "one_name", "tags", "Key (name)=(a) already exists.", "rolled_back" },
      { details.constraint, details.table, details.detail, details.outcome }
    )
    details = fails("42703", "nmae", pool:query "select nmae from tags")
    assert.equal(8, details.position)
    assert.matches("tags.name", details.hint)
  end)

  it("reports a failure of the implicit commit", function()
    local pool = open()
    assert(pool:query "create table late (n int unique deferrable initially deferred)")
    fails("23505", "duplicate key", pool:query "insert into late values (1), (1)")
  end)

  it("never gets the late reply of one that timed out", function()
    local pool = open { min = 1, max = 1 }
    local backend = value(pool, "select pg_backend_pid()")
    local hasty = pool:with { query_timeout = "100ms" }
    assert.equal(
      "unknown",
      fails("query_timeout", "query_timeout", hasty:query "select 'A', pg_sleep(60)").outcome
    )
    assert.equal("B", value(pool, "select 'B'"))
    assert.equal(backend, value(pool, "select pg_backend_pid()"))
    assert.equal(0, database:sessions "wait_event = 'PgSleep'")
  end)

  it("leaves a lease usable after a timeout", function()
    local conn = assert(open({ query_timeout = 0.5 }):acquire())
    assert(conn:query "set work_mem = '7MB'")
    fails("query_timeout", "timed out", conn:query "select 'A', pg_sleep(60)")
    assert.equal("7MB", value(conn, "show work_mem"))
    conn:release()
  end)

  it("has one deadline for the queue and the statement", function()
    local pool = open { min = 1, max = 1, acquire_timeout = "1h", query_timeout = false }
    assert(pool:wait_ready())
    local view = pool:with { deadline = "300ms" }
    fails("query_timeout", "deadline", view:query "select pg_sleep(600)")
    local held = assert(pool:acquire())
    assert.equal("not_sent", fails("timeout", "", view:query "select 1").outcome)
    held:release()
  end)

  it("is rolled back if it leaves a transaction open", function()
    local pool = open { max = 1 }
    fails("invalid", "left a transaction open", pool:query "begin")
    fails("invalid", "left a transaction open", pool:script "begin; create table unfinished (n int)")
    assert.is_nil(value(pool, "select to_regclass('unfinished')::text"))
  end)

  it("refuses bad input by its cause, and the pool stays whole", function()
    local pool = open { min = 1, max = 1 }
    fails("invalid", "SQL contains a zero byte", pool:query "select 1\0; select 2")
    fails("invalid", "parameter 2 contains a zero byte", pool:query("select $1, $2", "a", "b\0c"))
    fails("22021", "invalid byte sequence", pool:query("select $1::text", "\255"))
    fails("invalid", "supplies 1 parameters.*requires 2", pool:query("select $1::int, $2::int", 1))
    fails("invalid", "supplies 2 parameters.*requires 1", pool:query("select $1::int", 1, 2))
    fails("invalid", "parameter 1 is a bare table", pool:query("select $1", {}))
    fails("invalid", "parameter 1 is a function", pool:query("select $1", print))
    fails("invalid", "copy_in", pool:query "COPY pg_class FROM /* here */ STDIN")
    fails("invalid", "copy_out", pool:query "copy (select 1) to stdout")
    local many = {}
    for i = 1, 65536 do
      many[i] = i
    end
    fails("invalid", "at most 65535", pool:batch("select 1", { many }))
    assert.equal(
      40,
      value(
        pool,
        "select $40::int" .. (", $%d::int as p"):rep(39):format(unpack(many, 1, 39)),
        unpack(many, 1, 40)
      )
    )
    assert.has_error(function()
      pool:query(42)
    end, "the SQL must be a string, not a number")
    assert.equal(1, pool:stats().opened)
  end)

  it("refuses a reply past max_result_size while it arrives, and stops the server", function()
    local pool = open { max = 1, max_result_size = 1000000 }
    assert.equal(900, #assert(pool:query "select repeat('x', 1000) from generate_series(1, 900)"))
    fails("too_large", "stream", pool:query "select repeat('x', 1000), generate_series(1, 2000000000)")
    assert(pool:configure { max_result_size = 2000 })
    fails("too_large", "max_result_size", pool:query "select repeat('x', 3000)")
    assert.equal(1, value(pool, "select 1"))
    eventually(function()
      return database:sessions "state = 'active'" == 0
    end)
  end)

  it("meters a reply on a unix socket too", function()
    local server = postgres.start {
      settings = { unix_socket_directories = "@cistern-spec" },
      hba = "local all all trust\nhost all all 127.0.0.1/32 trust",
    }
    local pool = open { url = server.url, host = "@cistern-spec", max_result_size = 1000000 }
    assert.is_nil(value(pool, "select inet_server_port()"))
    for _ = 1, 3 do
      assert.equal(900, #assert(pool:query "select repeat('x', 1000) from generate_series(1, 900)"))
    end
    fails("too_large", "stream", pool:query "select repeat('x', 1000), generate_series(1, 2000000000)")
  end)

  it("sends and receives values far larger than the socket's buffers", function()
    local text = ("0123456789"):rep(2000000)
    assert.is_true(text == value(open(), "select $1::text", text))
  end)

  it("runs a script, and gives each statement's rows", function()
    local pool = open()
    local rows =
      assert(pool:script "create table steps (n int); insert into steps values (1), (2); table steps")
    assert.same({ { n = 1 }, { n = 2 } }, rows)
    assert.same({ "CREATE TABLE", 2 }, { rows.results[1].tag, rows.results[2].affected })
    fails("22012", "division", pool:script "insert into steps values (3); select 1 / 0")
    fails("invalid", "copy_in", pool:script "select 1; copy steps from stdin")
    assert.equal(2, value(pool, "select count(*) from steps"))
  end)

  it("does not say that a script was rolled back once part of it may have committed", function()
    local pool = open()
    database:sql [[create table halves (committed_at int);
      create procedure half() language plpgsql as $$
        begin insert into halves values (1); commit; perform 1 / 0; end $$]]
    for sql, outcome in pairs {
      ["begin; insert into halves values (1); end; select 1 / 0"] = "unknown",
      ["call half()"] = "unknown",
      ["insert into halves (committed_at) values (1); select 1 / 0"] = "rolled_back",
    } do
      assert.equal(outcome, fails("22012", "zero", pool:script(sql)).outcome, sql)
    end
    assert.equal(2, value(pool, "select count(*) from halves"))
  end)

  it("runs on both copies of a module that was loaded again", function()
    local source = [[
      local function load_and_open(name)
        for module in pairs(package.loaded) do
          package.loaded[module] = not module:find "^cistern" and package.loaded[module] or nil
        end
        local pool = assert(require("cistern").pool { name = name, url = arg[1], acquire_timeout = 30 })
        assert(pool:query "select 0")
        return pool
      end
      local old, new = load_and_open "old", load_and_open "new"
      print(assert(old:query "select 1 as n")[1].n, assert(new:query "select 2 as n")[1].n)
    ]]
    assert.equal("1\t2\n", process.check(process.lua { database.url, source = source }))
  end)

  it("gives a procedure's OUT values", function()
    local pool = open()
    assert(pool:query "create procedure twice(n int, out result int) language sql as 'select 2 * n'")
    local twice = assert(pool:prepare "call twice($1, null)")
    assert.same({ { { result = 4 } }, { { result = 6 } } }, { twice(2), (twice:query(3)) })
  end)
end)
