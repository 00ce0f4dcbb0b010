local cistern = require "cistern"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local monitor = require "cistern.monitor"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

describe("the logger", function()
  local open = pools.opener(postgres.shared())
  local records

  local function keep(line)
    records[#records + 1] = cjson.decode(line)
  end

  before_each(function()
    records = {}
  end)

  it("writes an event as one line of JSON, without parameters, until it is stopped", function()
    local pool, path = open { name = "shop", slow_query = 0 }, process.file("log", "")
    local stop = assert(monitor.log(pool, { to = path, events = { "slow_query" } }))
    assert(pool:with({ client = "a\n\27\255" }):query("select\n$1::text", "secret"))
    stop()
    assert(pool:query "select 2")
    local record = cjson.decode((assert(files.read(path):match "^([^%c]+)\n$")))
    assert.same(
      { "slow_query", "warn", "shop", "select\n$1::text", "a\n\27\\xFF" },
      { record.event, record.level, record.pool, record.sql, record.client }
    )
    assert.not_matches("secret", files.read(path))
  end)

  it("limits the lines of each event, and counts the rest", function()
    local pool, sent = open { clients = { ["*"] = { deny = true } } }, 0
    assert(monitor.log(pool, { to = keep, events = { "rejected" }, rate = 2 }))
    eventually(function()
      sent = sent + 1
      pool:query "select 1"
      return #records > 0 and records[#records].suppressed
    end)
    assert.equal(sent, #records + records[#records].suppressed)
  end)

  it("logs a worker pool's failures", function()
    local workers = assert(cistern.workers { max = 1 })
    assert(monitor.log(workers, { to = keep }))
    assert(workers:submit("math", "abs", "x")):wait(20)
    assert(workers:close())
    assert.same({ "task_failed", "error" }, { records[1].event, records[1].level })
  end)

  it("refuses bad options and leaves no hook", function()
    local pool = open()
    pools.fails(
      "invalid",
      "did you mean 'leak'",
      monitor.log(pool, { to = keep, events = { "acquire", "leek" } })
    )
    pools.fails("invalid", "No such file", monitor.log(pool, { to = process.directory() .. "/no/log" }))
    pools.fails("invalid", "rate", monitor.log(pool, { rate = 0 }))
    assert(pool:query "select 1")
    assert.same({}, records)
  end)

  it("does not fail a query when it cannot write, and the failure is counted", function()
    local pool = open()
    assert(monitor.log(pool, { to = error, events = { "acquire" } }))
    assert(pool:query "select 1")
    assert.matches("cistern_hook_errors_total{[^}]*} 1\n", monitor.prometheus())
  end)
end)
