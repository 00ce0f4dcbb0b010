local cistern = require "cistern"
local cjson = require "cjson"
local core = require "cistern.core"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local array, bytea, json, null = cistern.array, cistern.bytea, cistern.json, cistern.null
local has_integers = _VERSION ~= "Lua 5.1"
local SEED = tonumber(os.getenv "SEED") or 20261111

describe("values", function()
  local open = pools.opener(database)
  local pool
  before_each(function()
    pool = open { min = 1 }
  end)

  it("keep every digit of an int8", function()
    assert.equal(811205756297019, value(pool, "select $1::int8", 811205756297019))
    assert.equal("811205756297019", value(pool, "select $1::int8::text", 811205756297019))
    for _, text in ipairs { "9223372036854775807", "-9223372036854775808", "9007199254740993" } do
      local read = value(pool, "select $1::int8", text)
      assert.equal(has_integers and "number" or "string", type(read))
      assert.equal(text, tostring(read))
      assert.equal(text, value(pool, "select $1::int8::text", read))
    end
    if not has_integers then
      local ffi = require "ffi"
      assert.equal("-9223372036854775807", value(pool, "select $1::int8", ffi.new("int64_t", -2 ^ 63) + 1))
    end
  end)

  it("keep floats, their special values, and numeric's text", function()
    local row = assert(
      pool:query(
        "select $1::float8 a, $2::float8 b, $3::float4 c, $4::float8 d, $5::int e, $6::numeric f, $7::numeric g",
        0 / 0,
        math.huge,
        -math.huge,
        -1 / math.huge,
        3.0,
        0.1,
        "12345678901234567890.10"
      )
    )[1]
    assert.is_true(row.a ~= row.a)
    assert.same({ math.huge, -math.huge, -math.huge, 3 }, { row.b, row.c, 1 / row.d, row.e })
    assert.same({ "0.1", "12345678901234567890.10" }, { row.f, row.g })
  end)

  it("keep floats on a server that is set to round them", function()
    local rounding = open { url = database:url_with { options = "-c extra_float_digits=-3" } }
    assert.equal(0.1 + 0.2, value(rounding, "select $1::float8", 0.1 + 0.2))
  end)

  it("carry every byte as bytea, in either output format", function()
    local all = {}
    for byte = 0, 255 do
      all[#all + 1] = string.char(byte)
    end
    all = table.concat(all):rep(5)
    local conn = assert(pool:acquire())
    for _, format in ipairs { "hex", "escape" } do
      assert(conn:query("set bytea_output = " .. format))
      assert.same({ all, "" }, { value(conn, "select $1", bytea(all)), value(conn, "select $1", bytea "") })
      assert.same({ all, null }, value(conn, "select $1::bytea[]", array { bytea(all), null }))
    end
    conn:release()
    fails("42883", "bytea", pool:query("select 1 + $1", bytea "four"))
  end)

  it("keep NULL, empty and look-alike array elements apart", function()
    assert.is_false(value(pool, "select 1 = any($1)", array {}))
    local odd = { null, "NULL", "", "a,b", '"\\{}', " " }
    assert.same(odd, value(pool, "select $1::text[]", array(odd)))
    assert.same({ null, "NULL", "", "a,b" }, value(pool, "select array[null, 'NULL', '', 'a,b']"))
    assert.same({ { a = 1 } }, (pool:query("select $1::int a, $2::int b, $3::int c", 1, null, nil)))
    assert.same({ 7, 8 }, value(pool, "select '[0:1]={7,8}'::int[]"))
    assert.equal(cjson.null, null)
  end)

  it("refuse an array that PostgreSQL could not hold as it is", function()
    local cycle = {}
    cycle[1] = cycle
    for pattern, list in pairs {
      ragged = { { 1, 2 }, { 3 } },
      mixed = { 1, { 2 } },
      holes = { 1, nil, 3 },
      ["not a list"] = { a = 1 },
      ["6 dimensions"] = cycle,
      ["empty lists"] = { {}, {} },
      ["element that is a function"] = { print },
    } do
      fails("invalid", "parameter 1 .*" .. pattern, pool:query("select $1::int[]", array(list)))
    end
  end)

  it("refuse a marked value inside JSON, which would be written as a list", function()
    for _, marked in ipairs { array { 1 }, bytea "a", json { a = 1 } } do
      fails("invalid", "marked", pool:query("select $1::jsonb", json { field = marked }))
    end
  end)

  it("pass as bytes in a SQL_ASCII database, through every cleaning", function()
    local name = "ascii_" .. database.database
    database:sql(("create database %s encoding 'SQL_ASCII' template template0"):format(name))
    local bytes = open { url = database:url_with { database = name }, max = 1 }
    assert(bytes:script "create table t (text text)")
    assert(bytes:query("insert into t values ($1)", "caf\233"))
    assert.equal("caf\233", value(bytes, "table t"))
    local checked = open { url = database:url_with { database = name, client_encoding = "UTF8" } }
    fails("22021", "UTF8", checked:query "table t")
  end)

  it("are decoded by the types of the server that answered, after a move to another", function()
    local first, second = postgres.start(), postgres.start()
    first:sql "create domain pad as int; create domain thing as int"
    second:sql "create domain pad as int; create domain thing as text"
    local oid = "select 'thing[]'::regtype::oid"
    assert.equal(first:value(oid), second:value(oid))
    local moving = open { url = first.url, max = 1 }
    assert.same({ 1, 2 }, value(moving, "select '{1,2}'::thing[]"))
    assert(moving:configure { url = second.url })
    require("spec.support.eventually")(function()
      return value(moving, "select inet_server_port()") == second.port
    end)
    assert.same({ "red", "green" }, value(moving, "select '{red,green}'::thing[]"))
    assert(moving:close())
    first:stop()
    second:stop()
  end)

  it("are not dropped when their decoder returns an error", function()
    local view = pool:with { types = { text = require("cjson.safe").decode } }
    assert.equal(1, value(view, "select '1'::text"))
    fails("invalid", "cannot be decoded: Expected", view:query "select '{'::text")
    fails("invalid", "cannot be decoded: Expected", view:query "select array['{']")
  end)

  it("let the server infer a parameter's type, so that an index is used", function()
    assert(
      pool:script "create table keyed as select gen_random_uuid() id from generate_series(1, 5000); create index on keyed (id); analyze keyed"
    )
    local id = value(pool, "select id from keyed limit 1")
    assert.matches("Index", value(pool, "explain select * from keyed where id = $1", id))
  end)

  it("are decoded by type name, in arrays and domains too, for types made later", function()
    pool =
      open { max = 1, types = { mood = string.upper, numeric = tonumber, ["public.pair"] = string.reverse } }
    assert(pool:transaction(function(conn)
      assert(
        conn:script "create type mood as enum ('glad', 'sad'); create domain age as int; create type pair as (a int, b int)"
      )
      assert.same({ "GLAD", null }, value(conn, "select '{glad,NULL}'::mood[]"))
    end))
    assert.same({
      {
        mood = "SAD",
        age = { 7 },
        n = 1.5,
        pair = { ")2,1(" },
        box = { "(1,1),(0,0)", "(2,2),(0,0)" },
        vector = "1 2",
      },
    }, (pool:query [[select 'sad'::mood, '{7}'::age[], 1.5 n, array[(1, 2)]::pair[] pair,
        '{(1,1),(0,0);(2,2),(0,0)}'::box[], '1 2'::int2vector vector]]))
    assert(pool:configure { types = { mood = error } })
    fails("invalid", "column 'mood' cannot be decoded: sad", pool:query "select 'sad'::mood")
  end)
end)

describe("random values, from seed " .. SEED, function()
  local open = pools.opener(database)
  local random = math.random
  local PIECES = { '"', "\\", ",", "{", "}", "'", " ", "\n", "NULL", "é", "語", "😀", "a", "$1", ";" }

  local function text()
    local parts = {}
    for i = 1, random(0, 6) do
      parts[i] = PIECES[random(#PIECES)]
    end
    return table.concat(parts)
  end

  local function document(depth)
    local kind = random(depth > 2 and 4 or 6)
    if kind <= 4 then
      return ({ text(), random(-99999, 99999) / 8, random(2) == 1, null })[kind]
    end
    local out = {}
    for i = 1, random(3) do
      out[kind == 5 and i or text()] = document(depth + 1)
    end
    return out
  end

  local function integer(limit)
    return function()
      return math.floor((random() * 2 - 1) * limit)
    end
  end

  local GENERATORS = {
    bool = function()
      return random(2) == 1
    end,
    int2 = integer(2 ^ 15 - 1),
    int4 = integer(2 ^ 31 - 1),
    int8 = integer(has_integers and 2 ^ 62 or 2 ^ 53),
    float8 = function()
      return (random() - 0.5) * 2 ^ random(-1000, 1000)
    end,
    float4 = function()
      return random(-9999, 9999) / 4
    end,
    numeric = function()
      return ("%d%09d.%09d"):format(random(1e9), random(1e9) - 1, random(1e9) - 1)
    end,
    text = text,
    bytea = function()
      return (
        ("."):rep(random(0, 40)):gsub(".", function()
          return string.char(random(0, 255))
        end)
      )
    end,
    date = function()
      return ("%04d-%02d-%02d"):format(random(9999), random(12), random(28))
    end,
    json = function()
      return document(0)
    end,
    jsonb = function()
      return { key = document(0) }
    end,
  }
  local MARKS = { bytea = bytea, json = json, jsonb = json }

  -- Returns what to send and what to expect.
  local function generate(name, shape, depth)
    if depth > #shape then
      if depth > 1 and random(5) == 1 then
        return null, null
      end
      local plain = GENERATORS[name]()
      if MARKS[name] then
        return MARKS[name](plain), plain
      end
      return plain, plain
    end
    local sent, expected = {}, {}
    for i = 1, shape[depth] do
      sent[i], expected[i] = generate(name, shape, depth + 1)
    end
    return depth == 1 and array(sent) or sent, expected
  end

  for name in pairs(GENERATORS) do
    it("come back the same as " .. name .. " and as arrays of it", function()
      local pool = open { min = 1 }
      math.randomseed(SEED)
      for _ = 1, 150 do
        local shape = {}
        for depth = 1, random(0, 3) do
          shape[depth] = random(3)
        end
        local sent, expected = generate(name, shape, 1)
        assert.same(expected, value(pool, "select $1::" .. name .. (shape[1] and "[]" or ""), sent))
      end
    end)
  end

  it("never make the array parser misbehave", function()
    math.randomseed(SEED)
    local accepted = 0
    for _ = 1, 20000 do
      local list, problem =
        core.decode({ random(5), "," }, random(4) > 1 and "{" .. text() .. text() .. "}" or text())
      assert.is_true(type(list) == "table" or problem == "the array's text is malformed")
      accepted = accepted + (list and 1 or 0)
    end
    assert.is_true(accepted > 1000 and accepted < 19000)
  end)
end)
