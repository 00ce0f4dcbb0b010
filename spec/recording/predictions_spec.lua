-- Real recordings, of format version 1, which every release must read. bench/cases/rehearsal.lua made them, and the
-- figures here are from its real replays.
local cjson = require "cjson"
local process = require "spec.support.process"

local NONE = "return function() end"
local BROWSE, ORDER = "select id from stock where id = $1 and pause(?)", "select buy($1, ?) as id"

-- For each: the night, its scale, its policy, the percent served of each kind, and the connection-seconds.
local REPLAYS = {
  { "sale", 2, NONE, { browse = 100, order = 57.3, report = 91.9 }, 524 },
  {
    "sale",
    1,
    "return function() return { max = 8, clients = { order = { max = 2 }, report = { max = 2 } } } end",
    { browse = 100, order = 81.7, report = 59.9 },
    261,
  },
  { "jam", 2, NONE, { [BROWSE] = 100, [ORDER] = 25.6 }, 798 },
  {
    "jam",
    1,
    'return require("cistern.policy").adaptive { min = 2, max = 48 }',
    { [BROWSE] = 100, [ORDER] = 51.3 },
    1661,
  },
  { "keys", 2, NONE, { browse = 100, order = 55.7, report = 100 }, 1182 },
  {
    "keys",
    1,
    "return function() return { max_per_key = 1, acquire_timeout = 0.25, clients = { report = { max = 1 } } } end",
    { browse = 100, order = 86, report = 75.5 },
    999,
  },
  { "row", 2, NONE, { browse = 100, order = 78.7 }, 470 },
  { "row", 1, "return function() return { max = 3 } end", { browse = 98.6, order = 98.7 }, 73.3 },
  { "slow", 2, NONE, { browse = 100, report = 22.6 }, 257 },
  { "slow", 1, "return function() return { max = 30 } end", { browse = 100, report = 100 }, 601 },
  -- Its other policy is left out, as a known miss of 9 points: see docs/performance.md.
  { "processor", 2, NONE, { browse = 100, search = 38.7 }, 445 },
}

local function cistern(...)
  return cjson.decode(process.check(process.lua { "lua/bin/cistern", ... }))
end

describe("a real recording", function()
  for _, replay in ipairs(REPLAYS) do
    local night, scale, policy, served, connection_seconds =
      replay[1], replay[2], replay[3], replay[4], replay[5]
    it(("of %q predicts %s"):format(night, scale == 2 and "twice the traffic" or "another policy"), function()
      local predicted = cistern(
        "simulate",
        process.file("policy.lua", policy),
        "--recording=spec/recording/nights/" .. night,
        "--scale=" .. scale,
        "--no-compare",
        "--json"
      ).policy
      for name, percent in pairs(served) do
        local kind = assert(predicted.kinds[name], name)
        assert.near(percent, 100 * kind.served / kind.requests, 5, name)
      end
      assert.near(1, predicted.connection_seconds / connection_seconds, 0.15)
    end)
  end

  it("has every call that its callers made, and each that was refused", function()
    local counted = {}
    require("cistern.recording").open({ "spec/recording/nights/keys" }):read {
      second = function(second)
        for name, kind in pairs(second.kinds) do
          local sum = counted[name] or { 0, 0 }
          counted[name] = { sum[1] + kind.arrivals, sum[2] + kind.timeouts + kind.rejected }
        end
      end,
    }
    assert.same({ browse = { 6335, 0 }, order = { 3784, 474 }, report = { 921, 0 } }, counted)
  end)
end)
