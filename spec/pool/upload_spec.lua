local cistern = require "cistern"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

local database = postgres.shared()
local fails, reach, value = pools.fails, pools.reach, pools.value
local LARGE = ("0123456789abcdef"):rep(1 + 2 ^ 20)
local LENGTH = "select length($1::text)"

describe("a very large parameter", function()
  local open = pools.opener(database)

  it("arrives whole in a query, a transaction, an atomic and a stream, with settings too", function()
    local pool = open { max = 1 }
    assert.is_true(LARGE == value(pool, "select $1::text", LARGE))
    fails("22012", "division", pool:query("select length($1::text) / 0", LARGE))
    fails("invalid", "copy_in", pool:query("copy x from stdin --" .. LARGE))
    assert.equal(#LARGE, assert(pool:atomic { { "select 1" }, { LENGTH, LARGE } })[2][1].length)
    for _, source in ipairs { pool, pool:with { settings = { work_mem = "7MB" } } } do
      assert.equal(
        #LARGE,
        source:transaction(function(tx)
          return value(tx, LENGTH, LARGE)
        end)
      )
      local lengths = {}
      for row in assert(source:stream(LENGTH, LARGE)) do
        lengths[#lengths + 1] = row.length
      end
      assert.same({ #LARGE }, lengths)
    end
    fails("22023", "nobody", pool:with({ settings = { role = "nobody" } }):stream(LENGTH, LARGE))
    assert.equal(1, pool:stats().opened)
  end)

  it(
    "holds up no other caller, and ends by its timeout or a kill while the server takes none of it",
    function()
      local link = proxy.start(database)
      local pool, other = open { url = link.url, min = 1, max = 1, check_after = false }, open {}
      local function stalled(code, pattern, source, meanwhile)
        assert(pool:query "select 1")
        link:freeze "existing"
        pools.together(function()
          assert.equal("unknown", fails(code, pattern, source:query(LENGTH, LARGE:rep(4))).outcome)
        end, function()
          cistern.sleep(0.05)
          assert.equal(1, value(other, "select 1"))
          meanwhile()
        end)
        link:cut()
        link:thaw()
        assert.equal(#LARGE, value(pool:with { acquire_timeout = 60 }, LENGTH, LARGE))
      end
      stalled("query_timeout", "timed out", pool:with { query_timeout = 0.3 }, function() end)
      stalled("cancelled", "killed", pool, function()
        reach(pool, { busy = 1 })
        assert.equal(1, pool:kill { id = pool:connections()[1].id })
      end)
      assert(pool:close())
      link:stop()
    end
  )
end)
