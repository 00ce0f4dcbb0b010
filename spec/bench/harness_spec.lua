-- The harness is Lua 5.4 code, so each example runs there as a child.
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local function run(source, ...)
  local env = { BENCH_ROUNDS = false, BENCH_SECONDS = false }
  return process.run(process.lua { runtime = "lua5.4", source = source, env = env, merge = true, ... })
end

describe("the benchmark harness", function()
  it("alternates sides, picks the best setting, takes medians and names skipped peers", function()
    local result = run [[
      local bench = require "bench.harness"
      local order, counts = {}, { 1, 3000, 1000, 8000 }
      local results = bench.compare {
        title = "t", rounds = 3,
        { name = "a", run = function()
          order[#order + 1] = "a"
          return { count = table.remove(counts, 1), seconds = 2, wrong = 0, p99 = 0.002 }
        end },
        { name = "b", settings = { 1, 5, 2 }, run = function(_, size)
          order[#order + 1] = size
          return { count = size * 100, seconds = 1, wrong = 0, cpu = 0.01 }
        end },
        { name = "c", skip = "not installed" },
      }
      print(table.concat(order))
      bench.ratio(results.a, results.b)
      bench.ratio(results.a, results.c)
    ]]
    assert.matches("\na152251a55aa5\n", result.output)
    assert.matches("| a +| +1,500 | +500 to 4,000 | +%- | +2 ms |", result.output)
    assert.matches("| b %(5%) +| +500 |.* 20 µs |", result.output)
    assert.matches("Skipped c: not installed", result.output)
    assert.matches("\n%- a against b: 3×\n$", result.output)
  end)

  it("fails on a wrong answer", function()
    local result = run [[
      local bench = require "bench.harness"
      bench.compare { title = "t", seconds = 0.01, { name = "a", run = function(seconds)
        return bench.repeated(seconds, function(n) return n ~= 1 end)
      end } }
    ]]
    assert.equal(1, result.status)
    assert.matches("a: 1 answers failed or were wrong", result.output)
  end)

  it("fails when nothing was done", function()
    local result = run [[
      require("bench.harness").compare { title = "t", { name = "a", run = function()
        return { count = 0, seconds = 1, wrong = 0 }
      end } }
    ]]
    assert.equal(1, result.status)
    assert.matches("a: nothing was done", result.output)
  end)

  it("keeps a resident program for many runs", function()
    local result = run [[
      local ask = require("bench.harness").resident {
        "sh", "-c", 'while read a b; do sum=$((sum + a * b)); echo "count=$sum"; done' }
      print(ask(2, 3).count, ask(4, 5).count)
    ]]
    assert.equal("6\t26\n", result.output)
  end)

  it("sends load on schedule while no answer comes", function()
    local server = nginx.start {
      locations = {
        ["/held"] = [[
          _G.arrived = (_G.arrived or 0) + 1
          while _G.arrived < 30 do ngx.sleep(0.01) end
          ngx.say("let go")]],
        ["/refused"] = "ngx.exit(503)",
      },
    }
    local result = run(
      [[
      local result = require("bench.harness.load").run {
        port = tonumber(arg[1]), seconds = 0.4, even = true,
        rate = function(elapsed) return elapsed < 0.2 and 50 or 152 end,
        request = function(index)
          return index % 4 == 0 and { path = "/refused" } or { path = "/held", group = "held" }
        end,
        on_response = function(request, response) assert(not request.group or response.body == "let go\n") end,
      }
      print(result.sent, result.served, result.statuses[503], result.groups.held.sent, result.p99 > 0.3)
    ]],
      server.port
    )
    assert.equal("40\t30\t10\t30\ttrue\n", result.output)
  end)

  it("mixes streams by their rates, and can call a function in place of a server", function()
    local result = run [[
      local result = require("bench.harness.load").run {
        { rate = 30000, request = { group = "steady" } },
        { rate = function(elapsed) return elapsed < 0.05 and 0 or 20000 end, request = { group = "late" } },
        seconds = 0.1,
        call = function(request) return request.group == "steady", "overloaded" end,
        on_response = function(request, _, _, due) assert(request.group == "steady" or due >= 0.05) end,
      }
      local steady, late = result.groups.steady, result.groups.late
      print(math.floor(steady.served / 1000 + 0.5), math.floor(late.statuses.overloaded / 1000 + 0.5), late.served)
    ]]
    assert.equal("3\t1\t0\n", result.output)
  end)
end)
