local eventually = require "spec.support.eventually"
local kit = require "spec.workers.kit"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local function handler(body)
  return [[
    local cistern = require "cistern"
    local workers, TASKS = cistern.workers.get(), "spec.workers.tasks"
    local gate = ngx.unescape_uri(ngx.var.arg_gate)
  ]] .. body
end

local LOCATIONS = {
  ["/ping"] = "ngx.print 'pong'",
  ["/spin"] = handler "ngx.print(assert(assert(workers:submit(TASKS, 'spin', gate)):wait()))",
  ["/forget"] = handler "assert(workers:submit(TASKS, 'spin', gate))",
  ["/echo"] = handler [[
    local future, _, code = workers:submit(TASKS, "echo", "echoed")
    ngx.print(code or future:wait())
  ]],
  ["/query"] = handler [[
    local source = "return assert((...):query 'select 42 as n')[1].n"
    ngx.print(assert(workers:submit(TASKS, "run", source, cistern.get()):wait()))
  ]],
  ["/stats"] = handler "ngx.print(require('cjson').encode(workers:stats()))",
}

describe("workers in nginx", function()
  local server

  local function start(options, more)
    server = nginx.start {
      init = ([[
        local cistern = require "cistern"
        local workers = assert(cistern.workers { %s })
        %s
      ]]):format(options, more or ""),
      init_worker = "require('cistern').start()",
      locations = LOCATIONS,
    }
  end

  local function spin(path)
    local gate = kit.gate()
    local request = server:send(path .. "?gate=" .. gate.path)
    gate:await_task()
    return gate, request
  end

  after_each(function()
    assert.equal(0, server:stop())
    assert.same({}, server:problems())
  end)

  it("leave the event loop free while their tasks spin", function()
    start "max = 2"
    local first_gate, first = spin "/spin"
    local second_gate, second = spin "/spin"
    for _ = 1, 20 do
      assert.equal("pong", server:text "/ping")
    end
    assert.equal(2, server:json("/stats").active)
    first_gate:open()
    second_gate:open()
    assert.same({ "20000", "20000" }, { first:response().body, second:response().body })
  end)

  it("start no thread in the master, where a task runs inline", function()
    start(
      "min = 2",
      [[
        assert(workers:submit("spec.workers.tasks", "echo", 7):wait() == 7)
        assert(select(3, workers:schedule({ every = 1 }, "spec.workers.tasks", "echo")) == "invalid")
      ]]
    )
    assert.equal(
      "1",
      process.check({ "grep", "Threads", "/proc/" .. server.child.pid .. "/status" }):match "%d+"
    )
    assert.equal(2, server:json("/stats").threads)
    assert.equal("echoed", server:text "/echo")
  end)

  it("query the pool of the request", function()
    start("max = 2", ("assert(cistern.pool { url = %q })"):format(postgres.shared().url))
    assert.equal("42", server:text "/query")
  end)

  it("refuse caller_runs", function()
    start "max = 1, queue = 0, on_full = 'caller_runs'"
    local gate = spin "/spin"
    assert.equal("overloaded", server:text "/echo")
    gate:open()
  end)

  it("yield while they wait for room", function()
    start "max = 1, queue = 0, on_full = 'wait', submit_timeout = 20"
    local gate = spin "/spin"
    local waiting = server:send "/echo"
    assert.equal("pong", server:text "/ping")
    gate:open()
    assert.equal("echoed", waiting:response().body)
  end)

  it("finish a request over a reload, and let the old worker exit under a task that never ends", function()
    start "max = 2"
    local old = server:workers()[1]
    spin "/forget"
    local gate, request = spin "/spin"
    server:reload()
    assert.equal("echoed", server:text "/echo")
    gate:open()
    assert.equal("20000", request:response().body)
    eventually(function()
      return server:log():find(("worker process %d exited with code 0"):format(old))
    end)
  end)
end)
