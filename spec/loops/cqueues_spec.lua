local cistern = require "cistern"
local cqueues = require "cqueues"
local postgres = require "spec.support.postgres"
local promise = require "cqueues.promise"
local scenarios = require "spec.loops.scenarios"

local database = postgres.shared()

local function spawn(body)
  local outcome = promise.new(body)
  return function()
    return (outcome:get())
  end
end

local function in_controller(body)
  local controller = cqueues.new()
  controller:wrap(body)
  assert(controller:loop())
end

describe("in cqueues, a pool", function()
  for index, scenario in ipairs(scenarios) do
    it(scenario.name, function()
      in_controller(function()
        scenarios.run(index, database:address(), spawn)
      end)
    end)
  end

  describe("that outlives a controller", function()
    local pool
    before_each(function()
      pool = assert(cistern.pool { url = database.url, max = 2 })
    end)
    after_each(function()
      assert(pool:close { timeout = 10 })
    end)

    local function echo(n)
      return assert(pool:query("select $1::int as n, pg_sleep(0.002)", n))[1].n
    end

    it("works in the next one, and blocks between them", function()
      local answers = {}
      for n = 1, 3, 2 do
        in_controller(function()
          answers[n] = echo(n)
        end)
        answers[n + 1] = echo(n + 1)
      end
      assert.same({ 1, 2, 3, 4 }, answers)
    end)

    it("serves two controllers at once, one inside the other", function()
      local inner, outer, sum = cqueues.new(), cqueues.new(), 0
      for n = 1, 40 do
        (n % 2 == 0 and inner or outer):wrap(function()
          local answer = echo(n)
          sum = sum + answer
        end)
      end
      outer:wrap(function()
        assert(inner:loop())
      end)
      assert(outer:loop())
      assert.equal(820, sum)
    end)

    it("wakes a coroutine whose query ended while a blocking call ran the loop", function()
      local controller, answer = cqueues.new(), nil
      controller:wrap(function()
        answer = echo(1)
      end)
      assert(controller:step(0))
      assert(pool:query "select pg_sleep(0.1)")
      assert(controller:loop(20))
      assert.equal(1, answer)
    end)
  end)
end)
