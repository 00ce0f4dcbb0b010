-- Seeded inputs for the C parsers that no other spec fuzzes. `make fuzz` runs them all under ASan.
local cistern = require "cistern"
local core = require "cistern.core"
local kit = require "spec.workers.kit"

local SEED = tonumber(os.getenv "SEED") or 618
local random = math.random

local function jumble(pieces, most)
  local parts = {}
  for i = 1, random(0, most) do
    parts[i] = pieces[random(#pieces)]
  end
  return table.concat(parts)
end

describe("random input, from seed " .. SEED, function()
  before_each(function()
    math.randomseed(SEED)
  end)
  after_each(kit.close_all)

  it("is a duration that is not negative, or is refused by name", function()
    local pieces =
      { "0", "1", "25", "9999999999", ".", "-", "e", " ", "ms", "s", "m", "h", "d", "nan", "\255", "%s" }
    local accepted = 0
    for _ = 1, 20000 do
      local seconds, message = core.duration("pause", jumble(pieces, 5))
      assert(seconds and seconds >= 0 or message:find "pause", message)
      accepted = accepted + (seconds and 1 or 0)
    end
    assert.is_true(accepted > 500 and accepted < 19000)
  end)

  it("is a client's name or range, or is refused", function()
    local pieces = { "10", "255", "256", ".", ".0.0.1", ":", "::", "ffff", "/", "/8", "/129", "*", "a", " " }
    local pool, accepted = assert(cistern.pool { min = 0 }), 0
    for _ = 1, 3000 do
      local ok, _, code = pool:configure { clients = { [jumble(pieces, 5)] = { max = 1 } } }
      assert(ok or code == "invalid")
      accepted = accepted + (ok and 1 or 0)
    end
    assert.is_true(accepted > 100 and accepted < 2900)
    assert(pool:close())
  end)

  it("is a step of an atomic, or is refused with its number", function()
    local pieces =
      { "with a as ", "(", ")", "select ", "update ", "returning ", "search ", "by ", "cycle ", "using " }
    for piece in ([[, ; ' " $1 $$ -- /* . a reindex alter cluster]]):gmatch "%S+" do
      pieces[#pieces + 1] = piece .. " "
    end
    local pool, accepted = assert(cistern.pool { min = 0 }), 0
    assert(pool:close())
    for _ = 1, 20000 do
      local _, message, code, details = pool:atomic { { jumble(pieces, 9), expect = 1 } }
      assert(code == "closed" or code == "invalid" and details.step == 1, message)
      accepted = accepted + (code == "closed" and 1 or 0)
    end
    assert.is_true(accepted > 200 and accepted < 19000)
  end)

  it("crosses to a worker and back unchanged", function()
    local function value(depth)
      local kind = random(depth > 4 and 5 or 7)
      if kind <= 5 then
        local text = jumble({ "\0", "\255", "a", ("b"):rep(127) }, 6)
        return ({
          text,
          random(-2 ^ 30, 2 ^ 30),
          random() * 2 ^ random(-99, 99),
          random(2) == 1,
          cistern.null,
        })[kind]
      end
      local out = {}
      for i = 1, random(0, 5) do
        out[kind == 6 and i * random(2) or value(9)] = value(depth + 1)
      end
      return out
    end
    local workers = assert(cistern.workers { preset = "single" })
    for _ = 1, 1000 do
      local sent = kit.pack(value(0), nil, value(0))
      assert.same(sent, kit.pack(kit.call(workers, "echo", sent[1], nil, sent[3])))
    end
  end)
end)
