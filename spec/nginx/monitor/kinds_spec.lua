-- The metrics by kind, across workers and reloads.
local kit = require "spec.nginx.monitor.kit"
local label = require("cistern.monitor.kind_metrics").label
local metrics = require "spec.support.metrics"

local CALLS = [[
  local query, pool = ngx.req.get_uri_args(), cistern.get "shop"
  for i = 1, tonumber(query.names or 1) do
    local view = pool:with { client = query.client, key = "sku 4711" }
    for _ = 1, tonumber(query.each or 1) do
      assert(view:query(("select 1 as %s%d"):format(query.column or "n", i)))
    end
  end
]]

local function arrivals(kind)
  return ('kind_arrivals_total{pool="shop",kind="%s"}'):format(kind)
end

describe("the metrics by kind", function()
  after_each(kit.stop)

  it(
    "are bounded, add up to the pool's, and never fall or jump as kinds are forgotten and workers replaced",
    function()
      local server, last = kit.start { workers = 2, token = false, locations = { ["/calls"] = CALLS } }, {}
      local function look(expected)
        local samples, sum, labels = server:metrics(), 0, 0
        for series, value in pairs(samples) do
          if series:find "^kind_arrivals" then
            sum, labels = sum + value, labels + 1
          end
        end
        for series, value in pairs(last) do
          local is_counter = series:find "^kind_.*_total{" or series:find "^kind_wait_duration"
          assert.is_true(not is_counter or samples[series] >= value, series)
        end
        assert.equal(samples['arrivals_total{pool="shop"}'], sum)
        for kind, count in pairs(expected) do
          assert.equal(count, samples[arrivals(kind)], kind)
        end
        last = samples
        return labels
      end
      server:text "/calls?client=checkout&each=7"
      look { checkout = 7 }
      for round = 1, 2 do
        server:text(("/calls?column=round%d_&names=300"):format(round)) -- a process follows 128
        assert.equal(33, look { checkout = 7 * round })
        server:reload()
        server:await_workers(2)
        server:text "/calls?client=checkout&each=7"
        look { checkout = 7 * round + 7 }
      end
      server:text "/calls?client=checkout&each=2"
      look { checkout = 23 }
      server:text "/calls?column=late&each=100"
      assert.equal(34, look {})
      assert.is_true(last[arrivals(label { name = "select ? as late1" })] > 0)
      server:text "/calls?column=busy&names=34&each=100"
      assert.equal(65, look {})
      local text = server:text "/cistern/metrics"
      metrics.check(text)
      assert.not_matches("sku", text)
      assert.is_nil(server:json("/cistern/status").pools[1].by_kind)
    end
  )

  it("give the label of a kind that has long been silent to another, which starts from nothing", function()
    local expire = "ngx.print(ngx.shared.cistern:expire('monitor.1:kind:1:shop', 0.001)) ngx.sleep(0.01)"
    local server = kit.start { locations = { ["/calls"] = CALLS, ["/expire"] = expire } }
    server:text "/calls?client=old&each=5"
    assert.equal(5, server:metrics()[arrivals "old"])
    assert.equal("true", server:text "/expire")
    server:text "/calls?client=new&each=2"
    local samples = server:metrics()
    assert.same(
      { [2] = 2 },
      { samples[arrivals "old"], samples[arrivals "new"], samples[arrivals "(other)"] }
    )
  end)

  it("escape names, and hold no statement or address", function()
    local server = kit.start { locations = { ["/calls"] = CALLS } }
    server:text "/calls?client=a%22b%5Cc%0Ad%FF"
    server:text "/calls?client=10.1.2.3&each=2"
    server:metrics()
    server:text "/query?sql=select+n+from+notes+where+n+=+5"
    local text = server:text("/cistern/metrics", { headers = kit.AUTHORIZED })
    metrics.check(text)
    assert.matches('kind="a\\"b\\\\c\\nd', text, 1, true)
    assert.not_matches("notes", text)
    assert.equal(2, metrics.parse(text)[arrivals "(address)"])
    local labels = {}
    for _, kind in ipairs(server:pool().kinds) do
      labels[kind.name] = kind.label
    end
    local statement = labels["select n from notes where n = ?"]
    assert.matches("^select #%x+$", statement)
    assert.equal(1, metrics.parse(text)[arrivals(statement)])
  end)
end)
