-- A view with rows = "json", against the server's own json_agg.
local cistern = require "cistern"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local SEED = tonumber(os.getenv "SEED") or 20270101

database:sql [[
  create extension hstore;
  create type mood as enum ('sad', 'so "so"');
  create domain price as numeric check (value >= 0);
  create domain pair as int[];
  create type nothing as ();
  create type single as (n int);
  create type inner_part as (at timestamptz, "a ""b"":)" text, doc jsonb, flags bool[]);
  create type outer_part as (gone int, cost price, parts inner_part[], one inner_part, feeling mood, tags hstore);
  alter type outer_part drop attribute gone;
  create type shade as enum ('dark');
  create function shade_json(shade) returns json language sql as 'select ''{"shade": 1}''::json';
  create cast (shade as json) with function shade_json(shade);
  create table notes (id int primary key, body text)]]

local PART = [[row('2024-02-29 12:00+00', e'x,"y" \\ (z)\n', '{"k": [1, "\""]}', '{t,NULL}')::inner_part]]

local EXPRESSIONS = {
  numbers = [[1::int2, -2147483648, 9223372036854775807, 12345678901234567890.1234567890, 1.50, 0.1::float4,
    1e300::float8, -0.0::float8, 1e-7::float8, 'NaN'::float8, 'Infinity'::float4, '-Infinity'::float8, 'NaN'::numeric,
    '-Infinity'::numeric, 5::price, 7::oid, 1.5::money]],
  ["NULL and booleans"] = "null, null::int, null::int[], null::single, null::record, true, false",
  strings = [['', 'NULL', 'é€😀', 'a'::char(3), 'x'::name, 'c'::"char", 'so "so"'::mood, '\x00ff'::bytea, ''::bytea,
    (select string_agg(chr(n), '') from generate_series(1, 300) n), '1 day 02:00'::interval, '10.0.0.1/8'::inet,
    point(1, 2), int4range(1, 5), '<a b="c"/>'::xml, b'101', 'pg_class'::regclass, pg_sleep(0)]],
  times = [['2024-02-29'::date, '0044-03-15 BC'::date, '123456-01-01'::date, 'infinity'::date, '-infinity'::timestamp,
    'infinity'::timestamptz, '2024-02-29 01:02:03'::timestamp, '2024-02-20 01:02:03.45 BC'::timestamp,
    '2024-07-01 12:00:00.123456+00'::timestamptz, '1800-01-01 00:00+00'::timestamptz, '0044-03-15 12:00+00 BC'::timestamptz,
    '20000-01-01 00:00+00'::timestamptz, '12:00:01.5'::time, '12:00+05'::timetz, array['2024-01-01 00:00+00'::timestamptz],
    array['0001-01-01 BC'::date], tstzrange('2024-01-01', null)]],
  JSON = [['{"b":  1.50, "a": [ ]}'::json, '{"b": 1e2, "a": "\u00e9\n"}'::jsonb, 'null'::jsonb, '"x"'::json,
    array['{"a": "b,}"}', null, 'null', '1']::jsonb[] ]],
  arrays = [['{}'::int[], '{1,NULL}'::int8[], '{{{1},{2}},{{3},{4}}}'::int[], '[0:1][-2:-1]={{1,2},{3,4}}'::int[],
    array['', 'NULL', null, 'a b', '"', '\', '{,}', '""', '='], array['NaN', 1.5]::float8[], array['\x01'::bytea],
    array[box '(1,2),(3,4)', box '(0,0),(1,1)'], array['sad'::mood], array[1::price], array['{1,2}'::pair, '{}'::pair, null::pair],
    '1 2'::int2vector, ''::int2vector, '3 4'::oidvector, array['1 2'::int2vector] ]],
  composites = ([[row()::nothing, row(null)::single, row(1)::single, array[row(null)::single, null], PART,
    row(null, '', null, '{}')::inner_part, row(1.50, array[PART, null, PART], PART, 'sad', 'a=>"\"b"')::outer_part,
    (select n from pg_namespace n where nspname = 'public')]]):gsub("PART", PART),
  hstore = [[''::hstore, hstore(array['a', 'NULL', e'b"\\\n=>', null, 'c', '']), array['a=>1'::hstore] ]],
}

local function same_as_server(pool, sql, ...)
  local expected = value(pool, ("select coalesce(json_agg(q), '[]')::text from (%s) q"):format(sql), ...)
  local text = assert(pool:with({ rows = "json" }):query(sql, ...))
  if #text < 10000 then
    assert.equal(expected, text)
  end
  assert.is_true(expected == text)
end

describe('a view with rows = "json"', function()
  local open = pools.opener(database)
  local pool, view
  before_each(function()
    pool = open { min = 1 }
    view = assert(pool:with { rows = "json" })
    database:sql "truncate notes"
  end)

  for name, expressions in pairs(EXPRESSIONS) do
    it(("writes %s as json_agg does"):format(name), function()
      same_as_server(pool, ("select %s from generate_series(1, 2)"):format(expressions))
    end)
  end

  it("writes times in any zone as json_agg does", function()
    for _, zone in ipairs { "UTC", "Asia/Kolkata", "America/St_Johns", "America/New_York" } do
      same_as_server(pool:with { settings = { timezone = zone } }, "select " .. EXPRESSIONS.times)
    end
  end)

  it("writes no rows, no columns and odd names as json_agg does", function()
    assert.equal("[]", view:query "select 1 where false")
    assert.equal("[]", view:query "")
    same_as_server(pool, "select from generate_series(1, 3)")
    same_as_server(pool, 'select 1 as a, null as a, 3 as "\t""\\", 4 as a_name_that_is_longer_than_most')
    same_as_server(pool, "select " .. ("1, "):rep(1599) .. "2")
  end)

  it("escapes a character wherever it stands in a string", function()
    math.randomseed(SEED)
    local pieces, texts =
      { '"', "\\", "\n", "\1", "\31", " ", "!", "#", "[", "]", "\127", "é", ",", "(", "}" }, {}
    for i = 1, 1000 do
      local text = {}
      for j = 1, math.random(0, 40) do
        text[j] = math.random(8) == 1 and pieces[math.random(#pieces)] or "a"
      end
      texts[i] = table.concat(text)
    end
    local sql = "select t, array[t, t], array[row(null, t, to_jsonb(t), null)::inner_part], hstore(t, t) "
    same_as_server(pool, sql .. "from unnest($1::text[]) t", cistern.array(texts))
  end)

  it("writes values and replies that take many slices as json_agg does", function()
    same_as_server(pool, "select n, md5(n::text), n % 2 = 0 from generate_series(1, 40000) n")
    same_as_server(
      pool,
      [[select t, to_jsonb(t), array['a', t], row(null, t, null, null)::inner_part, hstore('k', t),
        array(select generate_series(1, 250000)), repeat('x', 32768), array[repeat('x', 32768), repeat('y', 32767)]
      from repeat(e'abc"\\\n\x01', 270000) t]]
    )
  end)

  it("follows a composite's fields as they change", function()
    assert(pool:script "create type changing as (a int)")
    assert.equal('[{"c":{"a":1}}]', view:query "select row(1)::changing as c")
    assert(
      pool:script "alter type changing rename attribute a to b; alter type changing alter attribute b type text"
    )
    assert.equal('[{"c":{"b":"1"}}]', view:query "select row('1')::changing as c")
  end)

  it("refuses what it could only write wrongly, and says what to do", function()
    local details = fails("invalid", "column 'r' .* select to_json", view:query "select 1, row(1, '1') as r")
    assert.same({ column = "r", outcome = "unknown" }, details)
    fails("invalid", "to_json", view:query "select array[row(1)]")
    fails("invalid", "shade has its own cast to json", view:query "select array['dark'::shade]")
    fails(
      "invalid",
      "type is gone",
      view:atomic { { "create type brief as (a int)" }, { "select row(1)::brief" }, { "drop type brief" } }
    )
    assert.equal('[{"r":{"f1":1,"f2":"1"}}]', view:query "select to_json(row(1, '1'::text)) as r")
  end)

  it("refuses a time in another DateStyle, until the view sets ISO", function()
    for _, style in ipairs { "SQL, DMY", "Postgres, MDY", "Postgres, DMY", "German" } do
      local other = open { init_sql = ("set datestyle = '%s'"):format(style) }
      for _, sql in ipairs { "select current_date", "select now()", "select array[localtimestamp]" } do
        fails("invalid", "DateStyle is not ISO", other:with({ rows = "json" }):query(sql))
      end
      same_as_server(other:with { settings = { datestyle = "ISO" } }, "select " .. EXPRESSIONS.times)
    end
  end)

  it("gives text from a prepared statement, a lease and a transaction", function()
    local statement = assert(view:prepare "select $1::int as n")
    assert.equal('[{"n":1}]', statement(1))
    local conn = assert(view:acquire())
    assert.equal('[{"n":2}]', statement:on(conn):query(2))
    conn:release()
    local text = view:transaction(function(inside)
      assert.equal("[]", inside:query "insert into notes values (1)")
      return inside:transaction(function()
        return inside:query "update notes set body = 'sad' returning id, body::mood"
      end)
    end)
    assert.equal('[{"id":1,"body":"sad"}]', text)
    assert.equal(1, select("#", view:query "select 1"))
    assert.same({ { n = 1 } }, view:with({ rows = "named" }):query "select 1 as n")
  end)

  it("gives a script's last rows, each step's of an atomic, and each row of a stream", function()
    assert.equal('[{"b":2}]', view:script "select row(1) as a; select 2 as b")
    assert.equal("[]", view:script "select 1; delete from notes")
    assert.same(
      { "[]", '[{"id":1,"body":null}]', '[{"s":{"n":1}}]' },
      view:atomic {
        { "insert into notes values ($1)", 1, expect = 1 },
        { "table notes", expect = 1 },
        { "select row(1)::single as s" },
      }
    )
    local stream, count = assert(view:stream "select row(n)::single as s from generate_series(1, 5000) n"), 0
    assert.same({ "s" }, stream.columns)
    for row in stream do
      count = count + 1
      assert(row == ('{"s":{"n":%d}}'):format(count), row)
    end
    assert.equal(5000, count)
  end)

  it("leaves batches, COPY and the checks of parameters as they are", function()
    assert.equal(2, assert(view:batch("insert into notes values ($1)", { { 1 }, { 2 } })).affected)
    assert.equal(1, assert(view:copy_in("copy notes (id) from stdin", "3\n")).affected)
    fails("invalid", "is a list", view:query("select 'a' in ($1)", cistern.array { "a" }))
    assert.equal('[{"t":"\\\\"}]', view:query("select $1 as t", "\\"))
    fails("42P01", "missing", view:query "table missing")
  end)

  it("uses no decoder", function()
    local decoding = view:with { types = { int4 = error, jsonb = "text", text = "json" } }
    assert.equal('[{"a":1,"b":[],"c":"{"}]', decoding:query "select 1 as a, '[]'::jsonb as b, '{' as c")
  end)

  it("counts its rows in spans", function()
    local spans = {}
    assert(pool:configure {
      trace = function(span)
        spans[#spans + 1] = { span.returned, span.rows, span.command }
      end,
    })
    assert(view:query "insert into notes select generate_series(1, 3)")
    assert(view:query "select notes from notes")
    assert(view:script "update notes set body = ''; select 1")
    assert(view:atomic { { "delete from notes where id = 1 returning id" } })
    local stream = assert(view:stream "table notes")
    repeat
    until not stream:next()
    assert.is_nil(view:query "select row(1)")
    assert.same(
      { { 0, 3, "INSERT" }, { 3, 3, "SELECT" }, { 1, 4 }, { 1, 1, "DELETE" }, { 2, 2, "SELECT" }, { 0, 0 } },
      spans
    )
  end)

  it("gives text in a task too", function()
    local workers = assert(cistern.workers { min = 0, max = 1 })
    finally(function()
      workers:close()
    end)
    local future =
      assert(workers:submit("spec.pool.json_rows_task", "query", view, "select 'sad'::mood as m"))
    assert.equal('[{"m":"sad"}]', future:wait(30))
  end)
end)
