local cistern = require "cistern"
local files = require "spec.support.files"
local json = require "cistern.json"
local kit = require "spec.workers.kit"
local paths = require "spec.support.paths"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local fails = pools.fails

describe("cistern.json", function()
  local open = pools.opener(postgres.shared())
  after_each(kit.close_all)

  it("writes a text as it was read", function()
    local text = '{"z":[],"id":1874520963100274689,"a":{},"n":null,"x":0.12345678901234567890,"é":"😀"}'
    assert.equal(text, json.encode(json.decode(text)))
    assert.is_false(json.decode "false")
  end)

  it("does what the manual's example says", function()
    local source = files.read(paths.root .. "/docs/json.md"):match "```lua\n(.-)```"
    assert(load("local cistern, pool = ...\n" .. source))(cistern, open())
  end)

  it("refuses what is not JSON, with the cause", function()
    fails("invalid", "^the JSON text is malformed at byte 6$", json.decode '{"a":}')
    fails("invalid", "malformed at byte 1", json.decode "")
    fails("invalid", "not UTF%-8", json.decode '"caf\233"')
    fails("invalid", "a string that is not UTF%-8", json.encode { "caf\233" })
    fails("invalid", "^the value cannot be written as JSON: it holds NaN", json.encode { 0 / 0 })
    assert.error_matches(function()
      json.decode(nil --[[@as string]])
    end, "must be a string, not nil")
  end)

  it("tells each value's type", function()
    local list, types = json.decode '[{},[],"1",18745209631002746891,1.5,false,null,{"a":1},[1]]', {}
    for index = 1, #list do
      types[index] = json.type(json.exact(list, index))
    end
    assert.equal("object array string number number boolean null object array", table.concat(types, " "))
    assert.is_nil(json.type(print))
    assert.is_nil(json.type(0 / 0))
    assert.is_nil(json.type(cistern.array {}))
  end)

  it("writes an int8 and a numeric as numbers", function()
    local pool = open()
    local row = assert(pool:query "select 7::int8 a, -1874520963100274689 b, 0.100000000000000000010 c")[1]
    local numbers = { json.number(row.a), json.number(row.b), json.number(row.c), json.number(row.none) }
    assert.equal("[7,-1874520963100274689,0.100000000000000000010]", json.encode(numbers))
    assert.equal("1.50", pools.value(pool, "select $1::jsonb::text", cistern.json(json.number "1.50")))
    for _, value in ipairs { "NaN", "", "01", "1.", "1e", "+1", '1,"admin":true', "1\n", true, math.huge, {} } do
      assert.error_matches(function()
        json.number(value)
      end, "must be a finite number")
    end
  end)

  it("moves a member to another table with its digits and its type", function()
    local text =
      '{"a":18745209631002746891,"b":"18745209631002746891","c":1.5,"d":0.1000000000000000000001,"e":[]}'
    local from = json.decode(text)
    local onto = json.decode '{"a":"18745209631002746891","b":18745209631002746891,"c":1.50,"d":0.1}'
    for key in pairs(from) do
      onto[key] = json.exact(from, key)
    end
    assert.equal(text, json.encode(onto))
    assert.equal(text, json.encode(kit.call(assert(cistern.workers { preset = "single" }), "echo", onto)))
    from.d = 2
    assert.equal("2", json.encode(json.exact(from, "d")))
  end)

  it("moves an element of an array that has shifted", function()
    local rest = '1.10,1.10,2,18745209631002746891,"18745209631002746891",1.0,1.00]'
    local list, copy = json.decode('["x",' .. rest), {}
    table.remove(list, 1)
    for index = 1, #list do
      copy[index] = json.exact(list, index)
    end
    assert.equal("[" .. rest, json.encode(copy))
    table.insert(list, 1, "y")
    assert.same({ "1.0", "1.00" }, { json.encode(json.exact(list, 7)), json.encode(json.exact(list, 8)) })
  end)

  it("walks a long array of equal numbers without searching it for each", function()
    local text = "[" .. ("1.0,1.00,"):rep(20000) .. "1]"
    local list, copy = json.decode(text), {}
    for index = 1, #list do
      copy[index] = json.exact(list, index)
    end
    assert.equal(text, json.encode(copy))
  end)

  it("takes exactly the bytes that are UTF-8", function()
    for _, good in ipairs { "\194\128", "\224\160\128", "\237\159\191", "\244\143\191\191" } do
      assert.equal(good, json.decode('"' .. good .. '"'))
    end
    for _, bad in ipairs { "\128", "\192\175", "\224\159\191", "\237\160\128", "\244\144\128\128", "\240\159" } do
      fails("invalid", "not UTF%-8", json.decode('"' .. bad .. '"'))
      fails("invalid", "not UTF%-8", json.decode("1\0" .. bad))
    end
  end)
end)
