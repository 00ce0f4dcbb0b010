local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local process = require "spec.support.process"

local function cistern(...)
  return process.run(process.lua { "lua/bin/cistern", ... })
end

-- One row a minute from 2026-03-01 10:00 UTC, with these rates a second.
local function trace_of(rates)
  local lines = { "time,count" }
  for i, rate in ipairs(rates) do
    lines[i + 1] = ("%d,%s"):format(1772359200 + (i - 1) * 60, rate * 60)
  end
  return process.file("trace.csv", table.concat(lines, "\n"))
end

local function policy_of(source)
  return process.file("policy.lua", 'local policy = require "cistern.policy"\n' .. source)
end

local function fixed(size)
  return policy_of(("return function() return { min = %d, max = %d } end"):format(size, size))
end

local STEADY = trace_of { 100, 100, 100 }
local PEAK = trace_of { 20, 20, 20, 20, 450, 990, 450, 20, 20, 20, 20, 20, 20, 20, 20, 20 }
local UNCHANGED = policy_of "return function() end"

local function simulate(policy, trace, ...)
  local run = cistern("simulate", policy, "--trace", trace, "--json", ...)
  assert(run.status < 2, run.errors)
  return cjson.decode(run.output), run
end

local function alone(policy, trace, ...)
  return simulate(policy, trace, "--no-compare", ...)
end

describe("the cistern command", function()
  it("rehearses a policy that also scales workers", function()
    local policy = policy_of [[return function(s)
      assert(s.workers.max == 3 and s.workers.queued == 0 and s.configured.workers.max == 3)
      return { max = 4, workers = { max = 8 } }
    end]]
    assert.equal(0, select(2, alone(policy, STEADY, "--workers", "3")).status)
    assert.equal(1, select(2, alone(policy, STEADY)).status)
  end)

  it("lists its commands, and refuses bad usage with status 2", function()
    assert.matches("simulate", cistern("--help").output)
    assert.matches("%-%-trace", cistern("help", "simulate").output)
    assert.matches("^cistern %d+%.%d+", cistern("--version").output)
    assert.equal(2, cistern().status)
    local run = cistern "simulat"
    assert.equal(2, run.status)
    assert.matches("unknown command 'simulat'", run.errors)
  end)
end)

describe("an interrupted command", function()
  it("exits with 130 and no traceback", function()
    local trace = process.file("long.csv", "00:00,5e8\n12:00,5e8\n")
    local child = process.spawn(process.lua { "lua/bin/cistern", "simulate", UNCHANGED, "--trace", trace })
    eventually(function()
      return child:errors():find "no dates"
    end)
    assert.equal(130, child:stop "INT")
    assert.not_matches("traceback", child:errors())
  end)
end)

describe("the simulated database", function()
  it("gives the waits that queueing theory predicts for one connection", function()
    -- Pollaczek-Khinchine: load / (1 - load) * service * (1 + variation^2) / 2
    local trace = trace_of { 700, 700, 700, 700, 700 }
    for _, variation in ipairs { 0, 0.5 } do
      local result = alone(UNCHANGED, trace, "--max=1", "--service-time=1ms", "--variation=" .. variation)
      local expected = 0.7 / 0.3 * 0.001 * (1 + variation ^ 2) / 2
      assert.near(expected, result.policy.wait_mean, expected * 0.05)
    end
  end)

  it("serves less past its capacity", function()
    local function served(size)
      local trace = trace_of { 400, 400 }
      return alone(fixed(size), trace, "--capacity=2", "--contention=0.1", "--set=max_waiting=20").policy.served
        / 120
    end
    assert.near(100, served(1), 2)
    assert.near(200, served(2), 4)
    assert.near(100, served(12), 2)
  end)

  it("follows a measured curve, between and past its points", function()
    local model = require "cistern.simulate.model"
    local saved = {
      curve = { { connections = 1, throughput = 100 }, { connections = 5, throughput = 250 } },
      variation = 0,
      connect_time = 0.01,
    }
    local path = process.file("model.json", model.encode(saved))
    assert.same(saved, model.read(path))
    assert.near(0.015, model.hold(saved, 3), 1e-9)
    assert.near(250, 10 / model.hold(saved, 10), 1e-6)
    local result = alone(fixed(5), trace_of { 400, 400 }, "--model", path, "--set", "max_waiting=20")
    assert.near(250, result.policy.served / 120, 5)
  end)

  it("refuses connections past its room", function()
    local run = alone(fixed(8), STEADY, "--max-connections=5").policy
    assert.equal(5, run.peak_connections)
    assert.is_true(run.connect_errors > 0)
  end)
end)

describe("cistern simulate", function()
  it("accounts for every request and connection, in every pool", function()
    local result = simulate(policy_of "return policy.littles_law { min = 2, max = 64 }", PEAK, "--fixed=3,20")
    local names = {}
    for i, run in ipairs(result.comparisons) do
      names[i] = run.name
      assert.equal(129000, run.requests)
      assert.equal(run.requests, run.served + run.timeouts + run.rejected)
    end
    assert.same({ "min 2, max 10", "fixed 10", "fixed 3", "fixed 20" }, names)
    local peak, small = result.comparisons[2], result.comparisons[3]
    assert.same({ true, 0 }, { peak.carries_peak, peak.refused })
    assert.near(10 * 960, peak.connection_seconds, 1)
    assert.near((150 + 690 + 150) * 60, small.refused, 2500)
    assert.equal(129000, result.policy.served + result.policy.refused)
    assert.is_true(result.policy.refused < 129)
    assert.is_true(#result.decisions > 1)
  end)

  it("says so when no fixed size carries the peak", function()
    local run = cistern("simulate", UNCHANGED, "--trace", STEADY, "--capacity=2", "--service-time=50ms")
    assert.matches("fixed 2, the fastest fixed size, since none carries the peak", run.output)
  end)

  it("gives the same output for a seed", function()
    local policy = policy_of "return policy.adaptive { min = 1, max = 64 }"
    local function output(seed)
      return select(2, simulate(policy, STEADY, "--processes=2", "--seed=" .. seed)).output
    end
    assert.equal(output(7), output(7))
    assert.not_same(cjson.decode(output(7)).policy, cjson.decode(output(8)).policy)
  end)

  it("keeps notes on the file out of the JSON", function()
    local holed =
      process.file("gap.csv", "Title\r\nt;n\r\n1772359200;6000,0\r\n1772359260;\r\n1772359320;6000\r\n")
    local _, run = alone(UNCHANGED, holed)
    assert.equal(select(2, alone(UNCHANGED, STEADY)).output, run.output)
    assert.matches("interpolated", run.errors)
  end)

  it("scales a trace", function()
    assert.equal(9000, alone(UNCHANGED, STEADY, "--scale=0.5").policy.requests)
    assert.equal(99, alone(UNCHANGED, PEAK, "--peak=99").trace.peak_rate)
  end)

  it("moves a trace onto a policy's calendar", function()
    local policy = policy_of [[
      return policy.calendar { timezone = "Asia/Shanghai",
        { name = "double 11", from = "11-11 00:00", to = "11-11 00:02", min = 20, max = 30 } }]]
    assert.equal(0, #alone(policy, PEAK).decisions)
    local result = alone(policy, PEAK, "--timezone=Asia/Shanghai", "--peak-at=2027-11-11 00:00")
    assert.equal("2027-11-10T15:55:00Z", result.trace.start)
    assert.matches("^2027%-11%-10T16:00:0", result.decisions[1].time)
    assert.matches("double 11", result.decisions[1].reason)
    assert.equal("2027-11-11T10:00:00Z", alone(policy, STEADY, "--date=2027-11-11").trace.start)
  end)

  it("gives each process a pool, and holds them all to a budget", function()
    assert.equal(32, alone(fixed(8), STEADY, "--processes=4").policy.peak_connections)
    local run = alone(fixed(8), STEADY, "--processes=4", "--budget=10").policy
    assert.is_true(run.served > 0 and run.peak_connections > 0)
    assert.same({ 0, true }, { run.refused, run.peak_connections <= 10 })
  end)

  it("passes parameters, an interval and a client's name to the script", function()
    local policy = policy_of [[
      return function(s)
        print(s.interval, s.params.label, s.params.on, s.clients.web ~= nil)
        return { max = s.params.size }
      end]]
    local result = alone(
      policy,
      STEADY,
      "--param=size=7",
      "--param=label=x",
      "--param=on=false",
      "--client=web",
      "--set=policy_interval=30s"
    )
    assert.equal(7, result.decisions[1].max)
    assert.equal(5, #result.logs)
    assert.matches("^30%.?0?%s+x%s+false%s+true$", result.logs[2].message)
  end)

  it("says when no window of a calendar fell in the trace, and what would put one there", function()
    for _, year in ipairs { "", "2020-" } do
      local policy = policy_of(
        ([[return policy.calendar { timezone = "Asia/Shanghai",
        { name = "sale", from = "%s11-11 00:00", to = "%s11-11 00:02", max = 30 } }]]):format(
          year,
          year
        )
      )
      local date = alone(policy, STEADY).caveats[1]:match '^No window.*%-%-peak%-at "(.-)"'
      assert.equal((year == "" and "2026-" or year) .. "11-10 16:00", date)
      assert.same({}, alone(policy, STEADY, "--peak-at", date).caveats)
    end
    assert.same({}, alone(UNCHANGED, STEADY).caveats)
  end)

  it("compares a policy with the same pools without it", function()
    local result = simulate(UNCHANGED, STEADY, "--limit=6")
    assert.equal("same", result.verdict.result)
    for _, field in ipairs { "name", "kind", "min", "max" } do
      result.policy[field] = result.no_policy[field]
    end
    assert.same(result.policy, result.no_policy)
    local run = cistern("simulate", fixed(30), "--trace", STEADY, "--set=password=s3cret")
    assert.matches(
      "^The policy is worse than no policy %(min 2, max 10%).\n  Worse: [%d.]+ connection%-hours",
      run.output
    )
    assert.not_matches("s3cret", run.output)
  end)

  it("exits with 1 on a missed objective", function()
    local function status(policy, ...)
      return select(2, alone(policy, PEAK, ...)).status
    end
    assert.equal(0, status(fixed(20), "--max-wait-p99=5ms", "--max-refused=0", "--max-connection-hours=6"))
    assert.equal(1, status(fixed(9), "--max-wait-p99=5ms"))
    assert.equal(1, status(fixed(3), "--max-refused=1%"))
    assert.equal(1, status(fixed(3), "--max-refused=1", "--max-refused=100%"))
    assert.equal(1, status(fixed(20), "--max-connection-hours=5"))
    assert.equal(1, status(fixed(20), "--max-peak-connections=19"))
    assert.equal(1, status(fixed(3), "--max-wait-p99=1s", "--set=max_waiting=0"))
  end)

  it("goes on serving when the policy fails, and exits with 1", function()
    local result, run = alone(policy_of 'return function() error("no such sale") end', STEADY)
    assert.same({ 1, 18000 }, { run.status, result.policy.served })
    assert.matches("no such sale", result.errors[1].message)
  end)

  it("gives up on a policy that is stuck in a C function", function()
    local runs = 'require("cistern.simulate.runs").STUCK_AFTER = 0.3'
    local stuck = policy_of 'return function() ("a"):rep(200):find((".-"):rep(12) .. "b") end'
    local run =
      process.run(process.lua { "-e", runs, "lua/bin/cistern", "simulate", stuck, "--trace", STEADY })
    assert.equal(2, run.status)
    assert.matches("policy.lua is stuck", run.errors)
  end)

  it("writes a self-contained report, in which a script's words stay text", function()
    local policy =
      policy_of [[return function(s) return { max = 12, reason = "<script>x</script> 100%" } end]]
    local path = process.directory "report" .. "/report.html"
    simulate(policy, PEAK, "--report", path)
    local html = files.read(path)
    for _, title in ipairs { "Traffic", "Size", "Waits", "Refusals", "Decisions" } do
      assert.matches("<h2>" .. title, html)
    end
    assert.matches('class="mark"[^\n]*&lt;script&gt;x&lt;/script&gt; 100%%', html)
    for _, pattern in ipairs { "<script", "src=", "href=", "url%(", "%f[%a]nan%f[%A]", "%f[%a]inf%f[%A]" } do
      assert.not_matches(pattern, html)
    end
  end)

  it("keeps a few refusals in sight beside many, and says which sizes are for each process", function()
    local path = process.directory "scales" .. "/report.html"
    simulate(fixed(4), PEAK, "--processes", "2", "--report", path)
    local html = files.read(path)
    assert.matches("<h2>Refusals.*>≤0%.1<.*>1<.*>10<.*>100<", html)
    assert.matches("name is for each process", html)
  end)

  it("reports on a trace with no requests", function()
    local path = process.directory "report" .. "/report.html"
    assert.equal(0, simulate(UNCHANGED, trace_of { 0, 0 }, "--report", path).policy.requests)
    assert.not_matches("%f[%a]nan%f[%A]", files.read(path))
  end)

  for _, case in ipairs {
    { "--processes must be a whole number from 1 to 256", "--processes=0" },
    { "--service-time", "--service-time=fast" },
    { "acquire_timeout", "--set=acquire_timeout=soon" },
    { "cannot set dry_run", "--set=dry_run=true" },
    { "max_wating", "--set=max_wating=1" },
    { "min", "--min=9", "--max=3" },
    { 'unknown time zone "Mars/Base"', "--timezone=Mars/Base" },
    { "--date takes a date", "--date=2026-02-30" },
    { "either --scale or --peak", "--scale=2", "--peak=5" },
    { "the limit is 2e+09", "--scale=1e8" },
    { "no kind is named 'browse'; the kinds are 'all'", "--max-refused=browse=1%" },
    { "either --trace or --recording", "--recording=." },
    { "needs --recording", "--pool=shop" },
    { "cannot write", "--report=no/such/folder.html" },
    { "which is an input", "--report=" .. STEADY },
    { "not a model saved by", "--model=" .. STEADY },
    {
      "version 1 of the model format, not 2",
      "--model=" .. process.file("m.json", '{"format":"cistern-model","version":2}'),
    },
  } do
    it("refuses with status 2: " .. case[1], function()
      local run = cistern("simulate", UNCHANGED, "--trace", STEADY, case[2], case[3])
      assert.same({ 2, "" }, { run.status, run.output })
      assert.matches(case[1], run.errors, 1, true)
    end)
  end

  it("refuses a policy that does not load, and a trace that cannot be read", function()
    local run = cistern("simulate", policy_of "return {", "--trace", STEADY)
    assert.equal(2, run.status)
    assert.matches("policy.lua:2", run.errors)
    run = cistern("simulate", UNCHANGED, "--trace", process.file("bad.csv", "t,n\n10:00,5\n10:01,x\n"))
    assert.equal(2, run.status)
    assert.matches("bad.csv: line 3", run.errors)
  end)
end)

describe("cistern simulate, on mixed work", function()
  local BROWSE = "select * from items where id = $1 <b>"
  local SALE = process.file(
    "sale.lua",
    ([[return {
    start = "2026-11-11", duration = 40, pool = { max = 8, acquire_timeout = 1 },
    kinds = {
      [%q] = { rate = 100, hold = "5ms" },
      order = { rate = 80, hold = "50ms", hot = { keys = 2 }, retry = { count = 1 } },
    } }]]):format(BROWSE)
  )

  local function rehearse(policy, ...)
    local run = cistern("simulate", policy, "--scenario", SALE, "--json", ...)
    assert(run.status < 2, run.errors)
    return cjson.decode(run.output), run.status
  end

  it("gives figures and judges objectives by kind", function()
    local limits = { "--max-refused", BROWSE .. "=0.1%", "--max-refused=order=10", "--max-time-p99=order=1m" }
    local result, status = rehearse(UNCHANGED, (table.unpack or unpack)(limits))
    local met = {}
    for _, objective in ipairs(result.objectives) do
      met[objective.kind .. " " .. objective.name] = objective.met
    end
    assert.same(
      { [BROWSE .. " refused_share"] = true, ["order refused"] = false, ["order latency_p99"] = false },
      met
    )
    assert.equal(1, status)
    for _, run in ipairs { result.policy, result.no_policy, result.comparisons[2] } do
      local order = run.kinds.order
      assert.same(
        { 3200, 3200, 4000 },
        { order.requests, order.served + order.refused, run.kinds[BROWSE].requests }
      )
      assert.near(0.5, order.served_share, 0.1) -- two rows take 40 a second
      assert.is_true(order.attempts >= order.requests + order.refused)
    end
  end)

  it("counts a cancelled request as refused", function()
    local result = rehearse(policy_of "return function() return { query_timeout = 0.002 } end")
    assert.same({ "worse", "worse" }, { result.verdict.kinds[BROWSE], result.verdict.kinds.order })
    assert.is_true(
      result.policy.query_timeouts > 6000 and result.policy.refused >= result.policy.query_timeouts
    )
  end)

  it("finds the smallest fixed size that carries it", function()
    local result = rehearse(UNCHANGED, "--scale=0.3")
    local peak = result.comparisons[2]
    assert.same({ true, 0 }, { peak.carries_peak, peak.refused })
    assert.is_true(rehearse(fixed(peak.max - 1), "--scale=0.3", "--no-compare").policy.refused > 0)
  end)

  it("reports by kind, with names as text", function()
    local path = process.directory "kinds" .. "/report.html"
    rehearse(UNCHANGED, "--report", path)
    local html = files.read(path)
    assert.matches('</h1>\n<p class="lead">The policy does the same as no policy', html)
    for _, title in ipairs {
      "Kinds",
      "Kinds in each pool",
      "Traffic by kind",
      "Waits by kind",
      "Refusals by kind",
    } do
      assert.matches("<h2>" .. title .. "<", html)
    end
    assert.matches("$1 &lt;b&gt;", html, 1, true)
    assert.not_matches("$1 <b>", html, 1, true)
  end)

  it("names only the settings that are not defaults, and no capacity where there is none", function()
    local flags = { "--no-compare", "--set=idle_timeout=600", "--set=max_waiting=9", "--capacity=1e6" }
    local run = cistern("simulate", UNCHANGED, "--scenario", SALE, (table.unpack or unpack)(flags))
    assert.matches("1 process, acquire_timeout 1, max 8, max_waiting 9, seed 1\n", run.output)
    assert.matches("10 ms a request, any number at once", run.output)
  end)

  it("refuses a trace's flag that has no trace to act on", function()
    local run = cistern("simulate", UNCHANGED, "--scenario", SALE, "--date-order=dmy")
    assert.same({ 2, "" }, { run.status, run.output })
    assert.matches("--date-order says how to read --trace", run.errors, 1, true)
  end)

  it("stops before callers that pause have taken all the memory", function()
    local flood = [[return { duration = 1, pool = { max_waiting = 0 },
      kinds = { a = { rate = 5e5, hold = 9, retry = { count = 1, backoff = "1h" } } } }]]
    local run = cistern("simulate", UNCHANGED, "--scenario", process.file("flood.lua", flood), "--no-compare")
    assert.equal(2, run.status)
    assert.matches("more than 400000 callers pause before a retry", run.errors)
  end)

  it("runs the example", function()
    local run = cistern(
      "simulate",
      "examples/policies/double-11.lua",
      "--scenario=examples/scenarios/sale-night.lua",
      "--no-compare"
    )
    assert.same({ 0, "" }, { run.status, run.errors })
    assert.matches("\nbrowse +132,000 +0 ", run.output)
    assert.not_matches("Note:", run.output)
  end)
end)
