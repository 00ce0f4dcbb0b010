-- Runs every query of the example dashboard against a Prometheus that scrapes a busy nginx.
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local http = require "spec.support.http"
local kit = require "spec.nginx.monitor.kit"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local socket = require "socket"
local urls = require "socket.url"

local DASHBOARD = cjson.decode(files.read(paths.root .. "/examples/grafana/cistern.json"))

local CONFIG = [[
global: { scrape_interval: 500ms }
scrape_configs:
  - { job_name: cistern, metrics_path: /cistern/metrics, static_configs: [{ targets: ["127.0.0.1:%d"] }] }
]]

local POLICY =
  [[return require("cistern.policy").calendar { { name = "sale", from = "00:00", to = "24:00" } }]]

local POOL = [[min = 1, max = 8, acquire_timeout = 60, policy = "policy.lua", policy_interval = "50ms",
  budget = { name = name, total = 40 }, clients = { bots = { deny = true, log = false } }]]

local function start_prometheus(server)
  local address = "127.0.0.1:" .. process.free_port()
  local child = process.spawn {
    "prometheus",
    "--config.file=" .. process.file("prometheus.yml", CONFIG:format(server.port)),
    "--storage.tsdb.path=" .. process.directory "prometheus",
    "--web.listen-address=" .. address,
    stop_signal = "KILL",
  }
  child:await(function()
    return http.request("http://" .. address .. "/-/ready").status == 200
  end)
  return child,
    function(route, arguments)
      local words = {}
      for name, value in pairs(arguments) do
        words[#words + 1] = urls.escape(name) .. "=" .. urls.escape(tostring(value))
      end
      local answer = cjson.decode(
        http.request(("http://%s/api/v1/%s?%s"):format(address, route, table.concat(words, "&"))).body
      )
      assert.equal("success", answer.status, answer.error)
      return answer.data
    end
end

-- Each round is 40 callers, of whom 10 are refused and 2 fail.
local function send_a_round(server)
  local requests = {}
  for query, count in pairs {
    ["client=browse"] = 20,
    ["client=checkout&sql=select+pg_sleep(0.05)"] = 8,
    ["client=bots"] = 10,
    ["sql=select+1/0"] = 2,
  } do
    for _ = 1, count do
      requests[#requests + 1] = server.url .. "/query?" .. query
    end
  end
  http.all(requests)
end

describe("the Grafana dashboard", function()
  after_each(kit.stop)

  it("has data for every query, and the right figures", function()
    local server =
      kit.start { workers = 2, pool = POOL, pools = { "shop", "other" }, files = { ["policy.lua"] = POLICY } }
    local prometheus, ask = start_prometheus(server)
    finally(function()
      prometheus:stop()
    end)

    -- The time of a scrape that began after this call, and in which `condition`, if given, held.
    local function next_scrape(condition)
      local since = socket.gettime()
      local query = 'timestamp(cistern_arrivals_total{pool="shop"})'
        .. (condition and " and on() " .. condition or "")
      return eventually(function()
        local found = ask("query", { query = query }).result[1]
        return found and tonumber(found.value[2]) > since and tonumber(found.value[2])
      end, { timeout = 60 })
    end

    send_a_round(server)
    local from = next_scrape()
    server:reload()
    server:await_workers(2)
    send_a_round(server)
    server:act("override", "pool=shop&min=1&max=5&duration=10m")
    local let_go = server:hold "reports"
    server:act("pause", "pool=shop")
    local waiters = { server:send "/query?client=browse", server:send "/query?client=browse" }
    eventually(function()
      local samples = server:metrics()
      assert.same({ 2, 1, 10 }, {
        samples['waiting_callers{pool="shop"}'],
        samples['connections{pool="shop",state="busy"}'],
        samples['max_connections{pool="shop"}'],
      })
      return samples['policy_window_open{pool="shop",window="sale"}']
    end)
    -- The budget's renewal makes a second connection busy for a moment, once a second.
    local to = next_scrape 'cistern_connections{pool="shop",state="busy"} == 1'
    local span = to - from + 0.001

    local variables = { pool = "shop", instance = ".*", __rate_interval = ("%.0fms"):format(span * 1000) }
    local function fill(query)
      return (query:gsub("%$([%w_]+)", function(name)
        return assert(variables[name], name)
      end))
    end
    local range = { start = ("%.3f"):format(from), ["end"] = ("%.3f"):format(to), step = 0.1 }

    local choices = {}
    for _, variable in ipairs(DASHBOARD.templating.list) do
      if variable.type == "query" then
        local selector, label = variable.query:match "^label_values%((.*), (%w+)%)$"
        choices[variable.name] = ask(("label/%s/values"):format(label), { ["match[]"] = fill(selector) })
      end
    end
    assert.same({ pool = { "other", "shop" }, instance = { "127.0.0.1:" .. server.port } }, choices)

    for _, annotation in ipairs(DASHBOARD.annotations.list) do
      range.query, range.start = fill(annotation.expr), range["end"]
      local series = assert(ask("query_range", range).result[1], annotation.name)
      assert.is_true(tonumber(series.values[1][2]) > 0, annotation.name)
    end

    local shown = {} -- by a panel's title, then by the legend
    for _, panel in ipairs(DASHBOARD.panels) do
      for _, target in ipairs(panel.targets or {}) do
        local result = ask("query", { query = fill(target.expr), time = range["end"] }).result
        assert.is_not_nil(result[1], target.expr)
        shown[panel.title] = shown[panel.title] or {}
        for _, series in ipairs(result) do
          local legend = target.legendFormat:gsub("{{(%w+)}}", function(label)
            return (assert(series.metric[label], label))
          end)
          assert.matches("^[%d.e+-]+$", series.value[2], nil, nil, target.expr)
          shown[panel.title][legend] = tonumber(series.value[2])
        end
      end
    end

    -- A rate times the span is the count between the two scrapes: a round, a holder and two waiters.
    local function assert_count(expected, title, legend)
      assert.near(expected, shown[title][legend] * span, expected * 0.01, title)
    end
    assert_count(22, "Arrivals by kind", "browse")
    assert_count(8, "Arrivals by kind", "checkout")
    assert_count(31, "Callers", "served")
    assert_count(10, "Callers", "turned away")
    assert_count(2, "Statements", "failed")
    assert.near(10 / 43, shown.Refused.refused, 0.005)
    assert.same({ 1, 0 }, { shown["Refused by kind"].bots, shown["Refused by kind"].browse })
    assert.is_true(shown["Hold time by kind"].checkout >= 0.05)
    assert.is_true(shown["Connections by kind"].checkout * span >= 8 * 0.05)
    assert.same(
      { 2, 2, 0 },
      { shown.Waiting.waiting, shown["Waiting by kind"].browse, shown["Waiting by kind"].checkout }
    )
    assert.same({ 1, 10, 0.1 }, { shown.Connections.busy, shown.Connections.max, shown["In use"]["in use"] })
    assert.same({ 1, 0, 40 }, { shown.Database.up, shown.Policy.failing, shown.Budget.total })
    assert.same({ [server:pool().policy.hash] = 1 }, shown.Script)
    assert.same({ sale = 1 }, shown.Window)

    server:act("resume", "pool=shop")
    assert.same({ "ok", "ok", "ok" }, { let_go(), waiters[1]:response().body, waiters[2]:response().body })
  end)
end)
