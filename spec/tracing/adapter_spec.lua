local cistern = require "cistern"
local kit = require "spec.tracing.kit"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
database:sql "create table items (n int, name text)"

describe("tracing the pgmoon adapter", function()
  local open = pools.opener(database)

  local function connect(config)
    local pg = pgmoon.new(config)
    assert(pg:connect())
    return pg
  end

  it("gives one span for each query, with a shape that has no literal", function()
    local pool = open { max = 1 }
    local taken = kit.collect(pool)
    local pg = connect { pool = pool, client = "shop" }
    assert(pg:query "begin")
    assert(pg:query "insert into items values (1, 'secret'), (2, 'other')")
    assert.equal(2, pg:query("select n from items where name = $1", "other")[1].n)
    assert(pg:query "select * from items; update items set n = 3")
    assert.is_nil((pg:query "select 1 / 0"))
    assert(pg:query "rollback")
    assert(pg:keepalive())
    local spans = taken()
    assert.same({
      "query [begin] 0",
      "query [insert into items values (1, 'secret'), (2, 'other')] 2",
      "query [select n from items where name = $1] 1",
      "query [select * from items; update items set n = 3] 4",
      "query [select 1 / 0] 0 22012",
      "query [rollback] 0",
    }, kit.outline(spans))
    assert.equal("insert into items values (?)", spans[2].shape)
    assert.equal("shop", spans[2].client)
  end)

  it("takes the function from the configuration of a pool that it opens", function()
    local config, spans = database:address(), {}
    config.pool_name = "own"
    config.cistern = {
      trace = function(span)
        table.insert(spans, span)
      end,
    }
    local pg = connect(config)
    assert(pg:query "select 1" and pg:keepalive() and cistern.get("own"):close())
    assert.same({ "query [select 1] 1" }, kit.outline(spans))
  end)

  it("shows the wait for a lease once, also when it ends in a timeout", function()
    local pool = open { max = 1 }
    local pg, taken = connect { pool = pool }, kit.collect(pool)
    local held = assert(pool:acquire())
    pg:settimeout(30)
    assert.is_nil((pg:query "select 1"))
    pg:settimeout(20000)
    pools.together(function()
      assert(pg:query "begin" and pg:query "commit")
    end, function()
      pools.reach(pool, { waiting = 1 })
      cistern.sleep(0.03)
      held:release()
    end)
    local spans = taken()
    assert.same({ "query [select 1] 0 timeout", "query [begin] 0", "query [commit] 0" }, kit.outline(spans))
    assert.is_true(spans[1].wait > 0.02 and spans[2].wait > 0.02 and spans[2].duration > spans[2].wait)
    assert.equal(0, spans[3].wait)
  end)

  it("gives a span for a connect that fails, and for a query that is refused unsent", function()
    local away = open { url = "postgresql://127.0.0.1:" .. process.free_port(), acquire_timeout = 0.2 }
    local taken = kit.collect(away)
    assert.is_nil((pgmoon.new({ pool = away }):connect()))
    local spans = taken()
    assert.same({ 1, "acquire", true }, { #spans, spans[1].call, spans[1].code ~= nil })

    local pool = open { max = 1 }
    local pg = connect { pool = pool, client = "shop" }
    taken = kit.collect(pool)
    local unsendable = setmetatable({}, {
      pgmoon_serialize = function()
        return nil, "secret"
      end,
    })
    assert.is_nil((pg:query("select $1", unsendable)))
    pg.config.client = {}
    assert.is_nil((pg:query "select 2"))
    pg:keepalive()
    spans = taken()
    assert.same({ "query [select $1] 0 invalid", "query [select 2] 0 invalid" }, kit.outline(spans))
    assert.equal("shop", spans[1].client)
  end)

  it("lets the trace function use the same object, once the lease is back", function()
    local pool = open { max = 1 }
    local pg, seen = connect { pool = pool }, {}
    assert(pool:configure {
      trace = function()
        seen[#seen + 1] = pg:query("select 7 as n")[1].n
      end,
    })
    assert.is_nil((pg:query "select 1 / 0"))
    assert.equal("22012", (pg:last_error()))
    assert.same({ 7 }, seen)
    pg:keepalive()
  end)
end)
