-- Scenario files, through the command's own reading of its flags.
local argparse = require "argparse"
local command = require "cistern.cli.simulate"
local exceptions = require "cistern.base.exceptions"
local files = require "spec.support.files"
local model = require "cistern.simulate.model"
local process = require "spec.support.process"
local recordings = require "spec.support.recordings"
local simulate_setting = require "cistern.cli.simulate_setting"
local tables = require "cistern.base.tables"
local traffic = require "cistern.simulate.traffic"

local START = 1772359200 -- 2026-03-01 10:00 UTC
local FOLDER = process.directory "scenario"
local PATH = FOLDER .. "/night.lua"

local function trace_file(name, start, rates)
  local lines = { "time,count,other" }
  for i, rate in ipairs(rates) do
    lines[i + 1] = ("%d,%d,60"):format(start + (i - 1) * 60, rate * 60)
  end
  return files.write(FOLDER .. "/" .. name, table.concat(lines, "\n"))
end

local function model_file(name, alone, best)
  local curve = { { connections = 1, throughput = alone }, { connections = 64, throughput = best } }
  return files.write(
    FOLDER .. "/" .. name,
    model.encode { curve = curve, variation = 0.2, connect_time = 0.01 }
  )
end

local TRACE = { "--trace", trace_file("site.csv", START, { 10, 100, 10 }), "--column=count" }

local parser = argparse()
command.define(parser)

local function attempt(source, flags, ...)
  local words = { "policy.lua", "--scenario", files.write(PATH, source), ... }
  for _, word in ipairs(flags or {}) do
    words[#words + 1] = word
  end
  return exceptions.protect(simulate_setting.read, select(2, assert(parser:pparse(words))))
end

local function read(...)
  local setting, caveats = assert(attempt(...))
  return setting, table.concat(caveats(setting), "\n")
end

local function requests(setting, name, from, to)
  local count = 0
  for _, part in ipairs(setting.kinds or { { name = "all", spans = setting.trace.spans } }) do
    count = count
      + (part.name == name and traffic.total(traffic.between(part.spans, from or 0, to or 1e6)) or 0)
  end
  return math.floor(count + 0.5)
end

describe("a scenario", function()
  it("gives each kind a share of the trace, the rest of it, a rate, steps or a trace of its own", function()
    trace_file("refunds.csv", START + 60, { 1, 2, 3 })
    local setting = read(
      [[local SALE = { opens = "2026-03-01 10:01", rate = 2 * (3 + 2 ^ 2) - -6 } -- 20
      return { kinds = {
        browse = {}; order = { share = 1 / 4 },
        report = { rate = 0.5, scale = 2 },
        ["sale" .. 1] = { rate = { { at = SALE.opens, rate = SALE.rate }, { at = "90s", rate = 0 } } },
        refund = { trace = { file = 'refunds.csv', column = "count" } }, --[=[ ]=]
      } }]],
      TRACE
    )
    local counts = tables.map({ "browse", "order", "report", "sale1", "refund" }, function(name)
      return requests(setting, name)
    end)
    assert.same({ 5400, 1800, 180, 600, 180 }, counts)
    assert.same({ 600, 60 }, { requests(setting, "sale1", 60, 90), requests(setting, "refund", 60, 120) })
    assert.same(
      { START, 180, 122, 60 },
      tables.map({ "start", "duration", "peak", "peak_offset" }, function(field)
        return math.floor(setting.trace[field] + 0.5)
      end)
    )
    assert.matches("outside the night was left out", table.concat(setting.trace.notes))
  end)

  it("says what it leaves unused", function()
    local _, caveats =
      read("return { kinds = { a = { share = 0.9 } },\npool = { clients = { b = { max = 1 } } } }", TRACE)
    assert.matches("leave out 10%% of the trace", caveats)
    assert.matches("night.lua:2: no kind or client is named 'b'", caveats)
  end)

  it("is scaled and moved with all its kinds, and its dates are found before or after the move", function()
    local source = [[return {
      timezone = "Asia/Shanghai", start = "2026-11-10 23:59", duration = "3m",
      kinds = { a = { rate = 10 }, b = { rate = { { at = "1m", rate = 40 }, { at = "2m", rate = 0 } } } },
      stalls = { { at = "2026-11-11 00:01", duration = 1 }, { at = "2027-06-18 20:00:30", duration = 1 } },
      slowdowns = { { at = "peak", duration = "1s", factor = 2, kinds = { "a" } } },
    }]]
    local setting = read(source, { "--peak=100", "--peak-at=2027-06-18 20:00" })
    assert.same({ 3600, 4800, 2 }, { requests(setting, "a"), requests(setting, "b"), setting.scale })
    assert.equal("2027-06-18 11:59", os.date("!%Y-%m-%d %H:%M", math.floor(setting.trace.start)))
    assert.same({ 120, 90, 60 }, { setting.locks[1].at, setting.locks[2].at, setting.slowdowns[1].at })
  end)

  it("stops only a table's own kinds with a lock on it", function()
    local function stopped(order, stall)
      local source = [[return { duration = 9, kinds = { browse = { rate = 1 }, order = { rate = 1, %s } },
        stalls = { { at = 1, duration = 1, %s } } }]]
      local setting, problem = attempt(source:format(order, stall))
      return not setting and problem or table.concat(setting.locks[1].kinds or { "all" }, " ")
    end
    assert.equal("order", stopped('table = "stock"', 'table = "stock"'))
    assert.equal("browse", stopped('table = "stock"', 'table = "browse"'))
    assert.equal("browse", stopped('table = "stock"', 'table = "stock", kinds = { "browse" }'))
    assert.equal("all", stopped("", 'table = "stock"'))
    assert.matches(":2: no kind has the table 'stok'", stopped('table = "stock"', 'table = "stok"'))
  end)

  it("crowds a step's requests into its first moments, and adds none", function()
    local setting = read('return { rushes = { { at = "peak", share = 0.5, within = "2s" } } }', TRACE)
    assert.same({ 7200, 3100, 2900 }, {
      requests(setting, "all"),
      requests(setting, "all", 60, 62),
      requests(setting, "all", 62, 120),
    })
    setting = read(
      [[return { kinds = { a = { share = 0.5 }, b = { share = 0.5 } },
      rushes = { { at = 30, over = 60, share = 1, within = 1, kinds = { "b" } } } }]],
      TRACE
    )
    assert.same(
      { 5, 1650, 3600 },
      { requests(setting, "a", 30, 31), requests(setting, "b", 30, 31), requests(setting, "b") }
    )
    assert.near(1655, setting.trace.peak, 1e-6)
  end)

  it("puts a share of a kind on hot rows for a time", function()
    local setting = read [[return { duration = 100, kinds = {
      order = { rate = 10, passes_key = true, hot = { keys = 2, share = 0.8, at = 50 }, retry = { count = 2 } } } }]]
    local ordinary, hot = setting.kinds[1], setting.kinds[2]
    assert.near(600, traffic.total(ordinary.spans), 1e-6)
    assert.near(400, traffic.total(hot.spans), 1e-6)
    assert.same({ 2, true, true, 2 }, { hot.keys, hot.locks_row, hot.passes_key, hot.retries })
    assert.same({ true, 100 }, { not ordinary.locks_row, setting.trace.duration })
  end)

  it("lets each kind reach the best throughput of its own model", function()
    model_file("narrow.json", 100, 400)
    model_file("wide.json", 50, 800)
    local setting = read [[return { duration = 1, kinds = {
      a = { rate = 1, model = "wide.json" }, b = { rate = 1, model = "narrow.json" } } }]]
    assert.near(4, model.parallelism(setting.model), 1e-9)
    for i, best in ipairs { 800, 400 } do
      assert.near(best, 4 / (setting.kinds[i].hold - setting.kinds[i].network), 1e-6)
    end
  end)

  it("gives way to the flags", function()
    local source = [[return { processes = 4, budget = 20, database = { capacity = 3, connect_time = "1s" },
      pool = { min = 8, max = 8, limit = 8, acquire_timeout = 2, policy_interval = "3s" } }]]
    local setting = read(source, TRACE, "--max=4", "--processes=2", "--capacity=5")
    assert.same({ min = "4", max = "4", limit = "8", acquire_timeout = "2" }, setting.options)
    assert.same({ 2, 20, 3 }, { setting.processes, setting.budget, setting.policy_interval })
    assert.same({ 5, 1 }, { setting.model.capacity, setting.model.connect_time })
    assert.equal("30", read(source, TRACE, "--max=30").options.limit)
  end)
end)

describe("a scenario with a recording", function()
  local RECORDING = {
    "--recording",
    (recordings.write {
      seconds = 60,
      options = { min = "2", max = "12" },
      clients = { order = { max = "4" } },
      second = function()
        return {
          kinds = { browse = { arrivals = 100, hold = 0.005 }, order = { arrivals = 10, hold = 0.02 } },
        }
      end,
    }),
  }

  it("changes the kinds that it names, adds others, and leaves the rest", function()
    local source = [[return { pool = { acquire_timeout = 1, clients = { report = { max = 1 } } }, kinds = {
      order = { scale = 3, hold = "40ms", passes_key = true, client = "checkout", retry = { count = 2 } },
      report = { share = 0.1 },
    } }]]
    local setting, caveats = read(source, RECORDING, "--scale=2")
    assert.same(
      { 12000, 3600, 1320 },
      { requests(setting, "browse"), requests(setting, "order"), requests(setting, "report") }
    )
    assert.near(16920, setting.trace.requests, 1e-6)
    local order = setting.kinds[2]
    assert.same(
      { "order", "checkout", true, 2 },
      { order.name, order.client, order.passes_key, order.retries }
    )
    assert.near(0.04, order.hold, 1e-9)
    assert.same({ "12", "1" }, { setting.options.max, setting.options.acquire_timeout })
    assert.same({ "order", "report" }, tables.keys(setting.clients))
    assert.matches("'order' 3 times its recorded traffic.*'report' new traffic", caveats)
  end)

  it("can shorten it, and put a kind on hot rows", function()
    local setting = read("return { duration = 30, kinds = { order = { hot = { keys = 1 } } } }", RECORDING)
    local hot = setting.kinds[#setting.kinds]
    assert.same(
      { 3000, 300, true },
      { requests(setting, "browse"), requests(setting, "order"), hot.locks_row }
    )
    assert.near(300, traffic.total(hot.spans), 1e-6)
  end)

  it("keeps a row locked while the application holds the connection", function()
    local folder = recordings.write {
      seconds = 60,
      second = function()
        return { kinds = { order = { arrivals = 2, hold = 0.04, outside = 0.9 } } }
      end,
    }
    local function locked_for(fields)
      local setting =
        read(("return { kinds = { order = { %s } } }"):format(fields), { "--recording", folder })
      local hot = setting.kinds[#setting.kinds]
      return hot.locks_row and hot.hold - hot.network + (hot.locked_network or 0)
    end
    assert.near(0.04, locked_for "hot = { keys = 1 }", 0.001)
    assert.near(0.08, locked_for 'keys = 5, locks_row = true, hold = "80ms"', 0.001)
    assert.near(0.014, locked_for 'hot = { keys = 1 }, locked_network = "10ms"', 0.001)
  end)

  it("does not take a misspelt name for a new kind", function()
    local _, problem = attempt("return { kinds = {\n  orders = { scale = 2 } } }", RECORDING)
    assert.matches(
      "night.lua:2: no recorded kind is named 'orders' (did you mean 'order'?)",
      problem,
      1,
      true
    )
  end)
end)

describe("a mistake in a scenario", function()
  -- The line with the mistake starts with `!`.
  local function refuses(message, source, flags)
    local line = select(2, source:match("^[^!]*"):gsub("\n", "")) + 1
    local setting, problem = attempt(source:gsub("!", "", 1), flags)
    assert.is_nil(setting, source)
    assert.matches(("%s:%d: "):format(PATH, line), problem, 1, true)
    assert.matches(message, problem, 1, true)
  end

  local function in_kind(message, fields, flags)
    refuses(
      message,
      "return { duration = 60, kinds = {\n  order = {\n    rate = 1,\n    " .. fields .. "\n} } }",
      flags
    )
  end

  local function at_top(message, fields, flags)
    refuses(
      message,
      "return {\n  duration = 60, kinds = { order = { rate = 1 } },\n" .. fields .. "\n}",
      flags
    )
  end

  it("is refused with its line, if it is in the syntax", function()
    in_kind("expected ',' or the '}' of the table from line 2", "hold = 1\n!keys = 2")
    in_kind("10ms is not a number", "!hold = 10ms")
    in_kind("this string never ends", '!client = "web')
    in_kind("bad escape", '!client = "\\q"')
    in_kind("rate is given twice, first on line 3", "!rate = 2")
    in_kind("web is not defined", "!client = web")
    in_kind("'*' cannot take \"1s\"", '!hold = 2 * "1s"')
    refuses("this comment never ends", "\n!--[[\nreturn {}")
    refuses("not the end of the file", "--[[\n]] return { [ [[\n]] ] = {\r\n!")
    refuses("must return a table", "\n!return 5")
    refuses("expected 'local' or 'return'", "!")
  end)

  it("is refused with its line, if it is code or too large", function()
    refuses("a scenario is data", "\n!while true do end")
    refuses("os is not defined", '\n!return os.execute("true")')
    refuses("a scenario is data", 'local s = "x"\n!return s:rep(1e9)')
    refuses("a scenario is data", "!return { duration = function() end }")
    refuses("at most 1024 bytes", 'local s = "xxxxxxxx"\n!' .. ("local s = s .. s "):rep(40))
    refuses("nested more than", "!return " .. ("{"):rep(100000))
    refuses("not UTF-8 text", "!" .. string.dump(function() end))
    refuses("at most 512 kB", "!return {}" .. (" "):rep(600000))
  end)

  it("is refused with its line, if it is in a kind", function()
    in_kind('unknown key "hodl"; did you mean "hold"?', "!hodl = 1")
    in_kind("hold must be from a microsecond to an hour", '!hold = "2h"')
    in_kind("keys must be a whole number", "!keys = 1.5")
    in_kind("variation must be a number", "!variation = 0 / 0")
    in_kind("locks_row must be true or false", '!locks_row = "yes"')
    in_kind("`passes_key` needs `keys`", "!passes_key = true")
    in_kind("`contention` needs `locks_row`", "keys = 1,\n!contention = 1")
    in_kind("`numbers_clients` needs `client`", "!numbers_clients = true")
    in_kind("`network` is a part of `hold`, which is 10 ms", '!network = "11ms"')
    in_kind("both `rate` and `share`", "!share = 1", TRACE)
    in_kind("count must be a whole number from 0 to 100", "retry = {\n!count = -1 }")
    in_kind("hot needs `keys`", "!hot = { share = 0.5 }")
    in_kind("this value needs a name", '!"reports"')
    in_kind("cannot read the model", '!model = "none.json"')
    refuses("cannot read the trace", 'return { kinds = { a = {\n!trace = "none.csv" } } }')
    refuses(
      "unknown option 'colum'",
      'return { kinds = { a = { trace = { file = "site.csv",\n!colum = 1 } } } }'
    )
    trace_file("old.csv", START - 86400, { 1, 1 })
    refuses("no time of", 'return { kinds = { a = {\n!trace = { file = "old.csv", column = 2 } } } }', TRACE)
    refuses(
      "start after the one before",
      "return { duration = 9, kinds = { a = { rate = { { at = 5, rate = 1 },\n!{ at = 4, rate = 1 } } } } }"
    )
    refuses("add up to 1.1", "return { kinds = { a = { share = 0.6 },\n!b = { share = 0.5 } } }", TRACE)
    refuses("`share` needs --trace", "return { duration = 1, kinds = {\n!a = { share = 1 } } }")
    refuses("other kinds take all", "return { kinds = { a = {},\n!b = {} } }", TRACE)
    refuses("no kind has any of --trace", "return {\n!kinds = { a = { rate = 1 } } }", TRACE)
    refuses("needs a name, as in", 'return { kinds = {\n!{ name = "a" } } }')
    refuses("needs a `duration`", "\n!return { kinds = { a = { rate = 1 } } }")
  end)

  it("is refused with its line, if it is in the pools, the database or an event", function()
    at_top('did you mean "stalls"?', "!stals = {}")
    at_top("max_waiting", "pool = {\n!max_wating = 1 }")
    at_top("acquire_timeout", 'pool = {\n!acquire_timeout = "soon" }')
    at_top("min", "pool = {\n!min = 9,\nmax = 3 }")
    at_top("maximum", "pool = { clients = { order = {\n!maximum = 1 } } }")
    at_top("connects to nothing", 'pool = {\n!password = "s3cret" }')
    at_top("capacity must be a number", "database = {\n!capacity = 0 }")
    at_top("unknown time zone", '!timezone = "Mars/Base"')
    at_top("start takes a date", '!start = "2026-02-30"')
    at_top(
      "no kind is named 'orders'; the kinds are 'order'",
      'stalls = { { at = 1, duration = 1, kinds = {\n!"orders" } } }'
    )
    at_top("a stall needs `duration`", "stalls = {\n!{ at = 1 } }")
    at_top("goes in braces of its own", "stalls = {\n!at = 1 }")
    at_top("outside the night", 'slowdowns = { { duration = 1, factor = 2,\n!at = "2m" } }')
    at_top("at must be a time from the start", 'stalls = { { duration = 1,\n!at = "00:05" } }')
    at_top("a rush needs `over`", "rushes = {\n!{ at = 1, share = 1, within = 1 } }")
    at_top("within must be less", "rushes = { { at = 1, share = 1, over = 5,\n!within = 5 } }")
  end)
end)
