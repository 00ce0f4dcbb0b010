local cistern = require "cistern"
local codec = require "cistern.values.json"
local kit = require "spec.workers.kit"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local json, json_array, null = cistern.json, cistern.json_array, cistern.null
local has_integers = _VERSION ~= "Lua 5.1"
local SEED = tonumber(os.getenv "SEED") or 731
local random = math.random

local function again(text, edit)
  local document = codec.decode(text)
  if edit then
    edit(document)
  end
  return assert(codec.encode(document))
end

describe("JSON", function()
  local open = pools.opener(database)
  after_each(kit.close_all)

  it("is written as it was read", function()
    for _, text in ipairs {
      '{"a":[],"b":{},"c":[[],{}],"d":null}',
      '{"zebra":1,"ant":{"y":1.0,"x":2},"list":[{"b":1,"a":2},{"b":3,"a":4},{"c":5,"a":6}]}',
      "[1.0,1,1.00,1e0,-0,-0.0,0.1234567890123456789012,1E+400,1e-400,0.00001]",
      '[9007199254740993,"9007199254740993",-9223372036854775809,123456789012345678901234567890]',
      [=[["\u0000\"\\\n","\ud800","😀"]]=],
      ("["):rep(20000) .. ("]"):rep(20000),
    } do
      assert.equal(text, again(text))
    end
    assert.same({ "é😀/" }, codec.decode [=[["\u00e9\ud83d\ude00\/"]]=])
    assert.equal('{"a":1}', again '{"a":1.0,"a":1}')
  end)

  it("changes only where it is edited", function()
    assert.equal(
      '{"price":2,"ids":[18745209631002746891,1.10],"gone":[],"tags":["a"],"new":1}',
      again('{"price":1.0,"ids":[5,18745209631002746891,1.10],"gone":[1],"tags":{}}', function(document)
        table.remove(document.ids, 1)
        table.remove(document.gone)
        document.tags[1], document.price, document.new = "a", 2, 1
      end)
    )
  end)

  it("keeps each spelling with its element when an array shifts", function()
    for _, rest in ipairs {
      "1.123456789012345678,1.123456789012345679]",
      '18745209631002746891,"18745209631002746891"]',
      "1,1.0,1.00]",
    } do
      assert.equal(
        "[" .. rest,
        again('["x",' .. rest, function(list)
          table.remove(list, 1)
        end)
      )
    end
    local one = has_integers and 1 or load "return 1LL"()
    assert.equal(
      '{"price":1}',
      again('{"price":1.50}', function(document)
        document.price = one
      end)
    )
  end)

  it("has an empty result or array as a list", function()
    local pool = open()
    assert.equal(
      "[[],[]]",
      codec.encode { assert(pool:query "select where false"), value(pool, "select '{}'::int[]") }
    )
  end)

  it("has integers as an int8 has them, and any other number as a float", function()
    local pool = open()
    local list = value(pool, "select '[731, 1e18, -9223372036854775808, 0.5, 1e300]'::jsonb")
    assert.same({ "731", "1000000000000000000" }, { tostring(list[1]), tostring(list[2]) })
    assert.same(
      { value(pool, "select (-9223372036854775808)::int8"), 0.5, 1e300 },
      { list[3], list[4], list[5] }
    )
    assert.equal(1, #value(pool, "select (repeat('[', 5000) || repeat(']', 5000))::jsonb"))
  end)

  it("takes any finite number, 64-bit integer or table keyed by ids", function()
    local pool, sevenths = open(), { 5e-324, 1.7976931348623157e308, 2 ^ 53 }
    for i = 1, 1000 do
      sevenths[#sevenths + 1] = i / 7
    end
    assert.same(sevenths, value(pool, "select $1::jsonb", json(sevenths)))
    local id = has_integers and tonumber "1874520963100274689" or load "return 1874520963100274689LL"()
    assert.equal(
      '{"2":[],"5":[1,null,3],"1874520963100274689":1874520963100274689}',
      value(pool, "select $1::text", json { [2] = json_array {}, [5] = json_array { 1, nil, 3 }, [id] = id })
    )
  end)

  it("refuses what it cannot hold, with the cause", function()
    local pool, cycle = open(), {}
    cycle.again = { cycle }
    for pattern, document in pairs {
      NaN = { 0 / 0 },
      Infinity = math.huge,
      ["a function"] = { print },
      ["a boolean"] = { [true] = 1 },
      ["contains itself"] = cycle,
      ["key 1 twice"] = { "a", ["1"] = "b" },
      ["array has the key name"] = json_array { name = 1 },
      ["one at 1000000000"] = json_array { [1e9] = 1 },
    } do
      fails(
        "invalid",
        "parameter 1 cannot be written as JSON.*" .. pattern,
        pool:query("select $1::json", json(document))
      )
    end
  end)

  it("survives a trip to a task and back", function()
    local text = '{"z":[],"id":18745209631002746891,"a":{},"rows":[{"b":1.50,"a":1},{"b":1,"a":1}]}'
    local workers = assert(cistern.workers { preset = "single" })
    assert.equal(text, codec.encode(kit.call(workers, "echo", codec.decode(text))))
  end)

  -- Without OpenResty's lua-cjson at hand, the check is that its marks are used.
  it("is marked for a lua-cjson that can mark arrays", function()
    local directory = not has_integers and os.getenv "CJSON_DIR"
    local output = process.check(process.lua {
      source = ([[
        local directory = %q
        package.cpath = directory .. "/?.so;" .. package.cpath
        local cjson = require "cjson"
        local real = cjson.array_mt
        cjson.array_mt, cjson.empty_array_mt = real or {}, cjson.empty_array_mt or {}
        local cistern = require "cistern"
        local function is_list(value)
          local mark = getmetatable(value)
          assert(real and cjson.encode(value) == "[]" or not real and (mark == cjson.array_mt or mark == cjson.empty_array_mt))
          assert(require("cistern.values.json").encode(value) == "[]")
          return value
        end
        local pool = assert(cistern.pool { url = %q })
        local row = assert(pool:query "select '{}'::int[] as a, '[]'::json as b")[1]
        is_list(row.a) is_list(row.b) is_list(cistern.json_array {})
        local none = is_list(pool:query "select 1 as n where false")
        local script = is_list(pool:script "select 1; select where false")
        local workers = cistern.workers { preset = "single" }
        local copy = is_list(workers:submit("spec.workers.tasks", "echo", none):wait())
        print(none.columns[1], none.affected, copy.tag, #script.results, row.a.columns)
      ]]):format(directory or "/nowhere", database.url),
    })
    assert.equal("n\t0\tSELECT 0\t2\tnil\n", output)
  end)
end)

describe("random JSON, from seed " .. SEED, function()
  local open = pools.opener(database)
  local NUMBERS =
    { "0", "-1", "1.0", "1.50", "1e18", "2.5E-7", "9007199254740993", "0.1", "1" .. ("0"):rep(30) }
  local STRINGS =
    { '""', '"a"', '"b"', '"1"', [["\n\\\""]], [["\u00e9é"]], [["\ud83d\ude00"]], '"9007199254740993"' }

  local function pick(list)
    return list[random(#list)]
  end

  local function document(depth)
    local kind, items = depth == 0 and random(4, 5) or random(depth > 3 and 3 or 5), {}
    if kind <= 3 then
      return pick(
        ({ NUMBERS, STRINGS, { "null", "true", ("%.17g"):format(random() * 10 ^ random(-20, 20)) } })[kind]
      )
    end
    for i = 1, random(0, 4) do
      items[i] = (kind == 5 and pick(STRINGS) .. " :\t" or "") .. document(depth + 1)
    end
    return (kind == 5 and "{%s}" or "[%s]"):format(table.concat(items, " ,\n"))
  end

  before_each(function()
    math.randomseed(SEED)
  end)

  it("is the same jsonb after it has been read and saved", function()
    local pool = open()
    for _ = 1, 1000 do
      local text = document(0)
      local row = assert(
        pool:query("select $1::text::json a, $1::text::jsonb b, $1::text::jsonb::text as text", text)
      )[1]
      local saved =
        assert(pool:query("select $1::jsonb::text a, $2::jsonb::text b", json(row.a), json(row.b)))[1]
      assert.same({ a = row.text, b = row.text }, saved, text)
    end
  end)

  it("is read or refused as malformed after any damage", function()
    local refused = 0
    for _ = 1, 20000 do
      local text = document(0)
      local at = random(#text)
      text = text:sub(1, at - 1)
        .. pick { "", "\0", '"', "\\", "\\u", "\\ud800", "[", "}", ",", "-", "e", "." }
        .. (random(3) == 1 and "" or text:sub(at + random(0, 1)))
      local ok, result = pcall(codec.decode, text)
      assert(ok and (result == null or codec.encode(result)) or result:find "malformed at byte", text)
      refused = refused + (ok and 0 or 1)
    end
    assert.is_true(refused > 5000 and refused < 19500)
  end)
end)
