-- A large reply is read in slices. Each has a bound on its work, so the least number of turns needs no clock.
local cistern = require "cistern"
local cqueues = require "cqueues"
local json = require "cistern.json"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local socket = require "cqueues.socket"
local uv = require "luv"

local database = postgres.shared()
database:sql "create extension hstore"
local fails, value = pools.fails, pools.value

local ROWS = 70000
local MANY_ROWS = ("select n, n::text as t, null as z from generate_series(1, %d) n"):format(ROWS)
local LONG = ('abc"\\\n'):rep(1200000)
local LONG_SQL = [[repeat(e'abc"\\\n', 1200000)]]

local function statements_run(pool)
  return pool:stats().queries
end

-- Gives how often another coroutine's I/O was served between the end of the statement and that of the call, and
-- then the call's values.
local function turns_during(pool, call)
  local before, turns, outcome = statements_run(pool), 0, nil
  pools.together(function()
    outcome = { call() }
  end, function()
    local near, far = socket.pair()
    near:setmode("b", "bn")
    near:write "x"
    while not outcome do
      cqueues.poll { pollfd = far:pollfd(), events = "r" }
      turns = turns + (statements_run(pool) > before and 1 or 0)
    end
    near:close()
    far:close()
  end)
  return turns, outcome[1], outcome[2], outcome[3], outcome[4]
end

-- With no pause there are at most four: the turns in which a caller is woken.
local function in_slices(pool, call)
  local turns, result, message = turns_during(pool, call)
  assert(result, message)
  assert(turns > 5, turns .. " turns")
  return result
end

local function check_rows(rows, null)
  assert.equal(ROWS, #rows)
  for i, row in ipairs(rows) do
    if row.n ~= i or row.t ~= tostring(i) or row.z ~= null then
      error("row " .. i .. " is wrong")
    end
  end
end

local function check_series(list, count)
  assert.equal(count, #list)
  for i = 1, count do
    if list[i] ~= i then
      error("element " .. i .. " is wrong")
    end
  end
end

describe("a large reply", function()
  local open = pools.opener(database)
  local pool
  before_each(function()
    pool = open { min = 1 }
  end)

  local function sliced(source, method, request)
    return in_slices(pool, function()
      return source[method](source, request)
    end)
  end

  local function sliced_value(sql)
    return sliced(pool, "query", ("select 1 as before, (%s) as v, 2 as after"):format(sql))[1].v
  end

  it("is told from a small one, which makes no pause", function()
    assert.is_true(turns_during(pool, function()
      return pool:query "select n, md5(n::text) from generate_series(1, 100) n"
    end) <= 4)
  end)

  it("lets others run between its rows", function()
    local rows = sliced(pool, "query", MANY_ROWS)
    check_rows(rows)
    assert.same({ ROWS, { "n", "t", "z" } }, { rows.affected, rows.columns })
    rows = sliced(pool:with { rows = "array" }, "query", MANY_ROWS)
    assert.same({ ROWS, tostring(ROWS), cistern.null }, rows[ROWS])
  end)

  it("lets others run in a script and an atomic, also with a type that is met late", function()
    local rows = sliced(pool, "script", MANY_ROWS .. "; select '1'::bit as b; " .. MANY_ROWS)
    check_rows(rows)
    check_rows(rows.results[1])
    check_rows(rows.results[3])
    assert.same({ { b = "1" } }, rows.results[2])
    local results = sliced(pool, "atomic", { { "select 1 as n" }, { MANY_ROWS, expect = ROWS } })
    assert.same({ { n = 1 } }, results[1])
    check_rows(results[2])
  end)

  it("lets others run inside one array, and inside one element", function()
    local lists = sliced_value "select array[a, a] from (select array(select generate_series(1, 130000)) a) s"
    check_series(lists[1], 130000)
    check_series(lists[2], 130000)
    local list = sliced_value(("array['a', %s, null]"):format(LONG_SQL))
    assert.is_true(#list == 3 and list[1] == "a" and list[2] == LONG and list[3] == cistern.null)
  end)

  it("lets others run inside one bytea, in either format", function()
    for _, format in ipairs { "hex", "escape" } do
      local view = pool:with { settings = { bytea_output = format } }
      local rows = sliced(view, "query", ("select convert_to(%s, 'utf8') as v"):format(LONG_SQL))
      assert.is_true(rows[1].v == LONG)
    end
  end)

  it("lets others run inside one JSON value, which keeps its order and its digits", function()
    local documents = {
      "select json_agg(json_build_array(n, json_build_object('zz', n, 'a', 1.50))) from generate_series(1, 25000) n",
      "select json_agg(n + 0.10) from generate_series(1, 90000) n",
      "select json_object_agg(-n, n) from generate_series(-90000, -1) n",
    }
    for _, sql in ipairs(documents) do
      local text = value(pool, ("select translate((%s)::text, e' \\n', '')"):format(sql))
      assert.is_true(text == json.encode(sliced_value(sql)))
    end
  end)

  it("lets others run inside one JSON string, however deep it lies", function()
    assert.is_true(sliced_value(("to_json(%s)"):format(LONG_SQL)) == LONG)
    local sql =
      [[array[(repeat('[', 40) || '{"k": "' || repeat('\u00e9\ud83d\ude00x', 300000) || '", "a": 1}' ]]
    local found = sliced_value(sql .. "|| repeat(']', 40))::json]")
    for _ = 0, 40 do
      found = found[1]
    end
    assert.is_true(found.k == ("é😀x"):rep(300000) and found.a == 1)
  end)

  it("lets others run while it is written as JSON", function()
    local view = pool:with { rows = "json" }
    local sql = "select repeat('x', 1000) as t from generate_series(1, 10000)"
    assert.equal(10000 * 1012 - 2, #sliced(view, "query", sql))
    assert.equal(8 * 1200000 + 1200010, #sliced(view, "query", ("select %s as t"):format(LONG_SQL)))
  end)

  it("fails as a small one does, if a decoder does in a late slice", function()
    local function decode(text)
      return text == tostring(ROWS) and error("the last is bad", 0) or text
    end
    local view = pool:with { types = { text = decode } }
    local details = fails(
      "invalid",
      "column 't' .*: the last is bad",
      select(
        2,
        turns_during(pool, function()
          return view:query(MANY_ROWS)
        end)
      )
    )
    assert.same({ column = "t", outcome = "unknown" }, details)
    view = pool:with { types = { text = "json" } }
    fails("invalid", "malformed at byte 3000002", view:query [[select '"' || repeat('x', 3000000)]])
    fails("invalid", "malformed at byte 400002", view:query [[select '[' || repeat('1,', 200000)]])
  end)

  it("lets others run in the pgmoon adapter", function()
    local pg, filling = pgmoon.new { pool = pool }, pgmoon.new { pool = pool, convert_null = true }
    assert(pg:connect() and filling:connect())
    pg:setup_hstore()
    check_rows(sliced(filling, "query", MANY_ROWS), filling.NULL)
    local function read(sql)
      return sliced(pg, "query", ("select (%s) as v"):format(sql))[1].v
    end
    check_series(read "select json_agg(n) from generate_series(1, 260000) n", 260000)
    local list = read "select array_agg(n::numeric) || null::numeric from generate_series(1, 40000) n"
    assert.equal(pg.NULL, table.remove(list))
    check_series(list, 40000)
    assert.equal(require("cistern.pgmoon.arrays").PostgresArray.__base, getmetatable(list))
    local map = read "select hstore(array_agg(n::text), array_agg(n::text)) from generate_series(1, 20000) n"
    for i = 1, 20000 do
      assert(map[tostring(i)] == tostring(i))
    end
    pg:keepalive()
    filling:keepalive()
  end)

  it("gives each of the adapter's objects its own connection, while their slices alternate", function()
    local function read()
      local pg = pgmoon.new { pool = pool }
      assert(pg:connect())
      pg:set_type_deserializer(25, "owner", function(owner, _)
        return owner
      end)
      for _, row in ipairs(assert(pg:query(MANY_ROWS))) do
        assert(row.t == pg)
      end
      pg:keepalive()
    end
    pools.together(read, read)
  end)

  it("lets luv's loop turn", function()
    local turns, first, last, rows = 0, nil, nil, nil
    local function note(text)
      first, last = first or turns, turns
      return text
    end
    local in_luv, check = open { loop = "luv", types = { text = note } }, assert(uv.new_check())
    finally(function()
      assert(in_luv:configure { loop = "auto" })
    end)
    check:start(function()
      turns = turns + 1
    end)
    coroutine.wrap(function()
      rows = in_luv:query(MANY_ROWS)
      check:close()
    end)()
    uv.run()
    check_rows(rows)
    assert.is_true(last - first > 5)
  end)
end)
