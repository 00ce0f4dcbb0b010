local cjson = require "cjson"
local kit = require "spec.nginx.kit"
local scenarios = require "spec.loops.scenarios"

local RUNNER = [[
return function(index)
  return require "spec.nginx.scenario"(index, require("cjson").decode(%q))
end]]

describe("in nginx, a pool", function()
  local server

  setup(function()
    server = kit.start {
      test_modules = true,
      expected = "a hook that fails on purpose",
      files = { ["runner.lua"] = RUNNER:format(cjson.encode(kit.database:address())) },
      locations = {
        ["/request"] = "reply { require 'runner'(tonumber(ngx.var.arg_index)) }",
        ["/timer"] = [[
          local done, outcome = require("ngx.semaphore").new(), nil
          ngx.timer.at(0, function(_, index)
            outcome = { require "runner"(index) }
            done:post()
          end, tonumber(ngx.var.arg_index))
          done:wait(60)
          reply(outcome)]],
      },
    }
  end)
  teardown(kit.stop)

  for index, scenario in ipairs(scenarios) do
    for _, place in ipairs { "request", "timer" } do
      it(("%s, in a %s"):format(scenario.name, place), function()
        assert.same({ true }, server:json(("/%s?index=%d"):format(place, index), { timeout = 90 }))
      end)
    end
  end
end)
