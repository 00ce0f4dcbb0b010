local literal = require "cistern.policy.literal"
local process = require "spec.support.process"
local testing = require "cistern.policy.testing"

local function load_script(source, options)
  return testing.pool(process.file("policy.lua", source), options)
end

local function refusal(source)
  local pool, message = load_script(source)
  assert.is_nil(pool)
  return message
end

local function running(body, options)
  return assert(load_script("return function(s)\n" .. body .. "\nend", options))
end

local function failure(body)
  local pool = running(body)
  local ok, message = pcall(pool.step, pool)
  assert.is_false(ok)
  return message
end

describe("loading a policy", function()
  it("names the file, the line and the cause", function()
    assert.matches("policy%.lua:2: unexpected symbol", refusal "\nx = = 1")
    assert.matches("policy%.lua:3: boom", refusal "\n\nerror('boom')")
    assert.matches("must return a function, and this one returns a table", refusal "return {}")
    assert.matches("returns nothing", refusal "")
    assert.matches(
      'policy%.lua:2: policy.adaptive: unknown key "mx"; did you mean "max"',
      refusal 'local policy = require "cistern.policy"\nreturn policy.adaptive { mx = 3 }'
    )
  end)

  it("refuses what is not a script", function()
    local directory = process.directory "policies"
    process.check { "mkfifo", directory .. "/pipe" }
    assert.matches("none.lua: No such file", select(2, testing.pool(directory .. "/none.lua")))
    assert.matches("not a file", select(2, testing.pool(directory)))
    assert.matches("not a file", select(2, testing.pool(directory .. "/pipe")))
    assert.matches("larger than 1 MB", refusal((" "):rep(2 ^ 20 + 1)))
    assert.matches("bytecode", refusal(string.dump(function() end)))
    assert.matches("save it as UTF%-8", refusal "\255\254r\0e\0t\0u\0r\0n\0")
  end)

  it("takes a file saved on Windows, and one that starts with #!, and keeps their line numbers", function()
    local pool =
      assert(load_script "\239\187\191-- 双十一\r\nreturn function()\r\n  return { max = 7 }\r\nend\r\n")
    assert.equal(7, pool:step().max)
    assert.matches(":3: boom", refusal "\239\187\191#!/usr/bin/env lua\r\n\r\nerror('boom')")
  end)

  it("does not call the function, and stops a top level that loops", function()
    assert.truthy(load_script "return function() error('called') end")
    assert.matches("instructions", refusal "while true do end")
  end)

  it("gives each text its own hash", function()
    assert.equal(running("return").hash, running("return").hash)
    assert.are_not.equal(running("return").hash, running("return nil").hash)
  end)
end)

describe("a running script", function()
  it("has no files, processes, debugger, FFI or loader", function()
    local pool = running [[
      for _, name in ipairs { "io", "debug", "ffi", "jit", "package", "load", "loadstring", "loadfile", "dofile",
        "getfenv", "setfenv", "newproxy", "coroutine", "collectgarbage", "module" } do
        assert(_G[name] == nil, name)
        assert(not pcall(require, name), name)
      end
      assert(not (os.execute or os.getenv or os.remove or os.exit or os.setlocale or string.dump or ("").dump))
      local host = require "cistern.policy.host"
      assert(host.read_zone("Asia/Tokyo") and not host.read_zone("../zoneinfo/Asia/Tokyo"))
      assert(not host.read_zone("leapseconds"))
      return { reason = "sealed" }]]
    assert.equal("sealed", pool:step().reason)
  end)

  for name, body in pairs {
    ["a loop"] = "while true do end",
    ["a loop that catches the error"] = "while true do pcall(function() while true do end end) end",
    ["a handler that loops"] = "xpcall(function() while true do end end, function() while true do end end)",
    ["a loop inside a library call"] = "table.sort({ 1, 2, 3 }, function() while true do end end)",
  } do
    it("is stopped in " .. name, function()
      assert.matches("policy%.lua:2: .* 5 million instructions", failure(body))
    end)
  end

  it("decides even if its reason is empty", function()
    assert.same({ max = 3, reason = "policy" }, running("return { max = 3, reason = '' }"):step())
  end)

  it("cannot hide in a finalizer", function()
    assert.matches("cannot use __gc", failure "setmetatable({}, { __gc = function() while true do end end })")
  end)

  it("is stopped at the memory cap, slowly or at once", function()
    assert.matches("memory cap", failure "local t = {} for i = 1, 1e9 do t[i] = ('x'):rep(1000) .. i end")
    assert.matches("memory cap", failure "return { reason = ('x'):rep(1e8) }")
  end)

  it("may make any amount of garbage", function()
    assert.equal(
      3,
      running("for i = 1, 2000 do local _ = ('x'):rep(100):rep(500) .. i end return { max = 3 }"):step().max
    )
  end)

  it("starts afresh after a leak has used up its memory", function()
    local pool = running "kept = kept or {} kept[#kept + 1] = ('x'):rep(7e6) .. #kept return { max = #kept }"
    assert.matches("memory cap", select(2, pcall(pool.run, pool, 10)))
    assert.equal(1, pool:step().max)
  end)

  it("keeps its state after an error", function()
    local pool = running "runs = (runs or 0) + 1 assert(runs ~= 2, 'second') return { max = runs }"
    pool:step()
    assert.matches("second", select(2, pcall(pool.step, pool)))
    assert.equal(3, pool:step().max)
  end)

  it("sees the sample's clock and the parameters, and can log", function()
    local params = { peak = 0.1, names = { 'a"\n\0', true } }
    local pool = running(
      [[print(os.date("!%F %T"), os.time() == s.time, s.params.peak == 0.1, #s.params.names[1], nil, "a\nb")
      for i = 1, 100 do require("cistern.policy").log(i) end]],
      { time = "2026-11-11 08:00", params = params }
    )
    pool:step()
    assert.equal("2026-11-11 08:00:01 true true 4 nil a b", pool.log[1])
    assert.equal(16, #pool.log)
  end)
end)

describe("a decision", function()
  it("may set everything that is documented, and has its sizes rounded up", function()
    local decision = running([[return { min = 1.2, max = 15 * 0.5, max_waiting = 9, acquire_timeout = "250ms",
      pipeline = 4, clients = { a = { max = 2, deny = false } }, budget = 40, workers = { max = 3 } }]]):step()
    assert.same({
      min = 2,
      max = 8,
      max_waiting = 9,
      acquire_timeout = 0.25,
      pipeline = 4,
      clients = { a = { max = 2, deny = false } },
      budget = { total = 40 },
      workers = { max = 3 },
      reason = "policy",
    }, decision)
  end)

  it("may set, in a calendar too, just what the table of options allows, and is shown that", function()
    local allowed = {}
    for name, option in pairs(require("cistern.core").pool_options()) do
      local setting = ("[%q] = 3"):format(name)
      if option.policy_sets and name ~= "budget.total" then
        local calendar = "require('cistern.policy').calendar { default = { " .. setting .. " } }"
        local pool = running(("assert(s.configured.%s) return %s(s)"):format(name, calendar))
        assert.equal(3, pool:step()[name])
        allowed[#allowed + 1] = name
      else
        assert.matches(
          name == "replicas" and "must be a table" or "cannot set",
          failure("return { " .. setting .. " }")
        )
      end
    end
    table.sort(allowed)
    assert.same(
      "acquire_timeout idle_timeout max max_per_key max_replica_lag max_waiting min pipeline query_timeout",
      table.concat(allowed, " ")
    )
  end)

  for value, cause in pairs {
    ["12"] = "not a number",
    ["{ 12 }"] = "key that is a number",
    ["{ max = 'many' }"] = "max must be a number, not a string",
    ["{ max = 0 / 0 }"] = "NaN",
    ["{ max = 1 / 0 }"] = "infinite",
    ["{ max = -1 }"] = "negative",
    ["{ max = 0 }"] = "max must be",
    ["{ min = 5, max = 4 }"] = "min %(5%) is above max %(4%)",
    ["{ maxx = 4 }"] = 'did you mean "max"',
    ["{ limit = 400 }"] = 'cannot set "limit"',
    ["{ acquire_timeout = 'soon' }"] = "acquire_timeout",
    ["{ clients = { a = { mx = 1 } } }"] = "mx",
    ["{ clients = { a = 1 } }"] = "rule must be a table",
    ["{ budget = { name = 'x' } }"] = "only a budget's total",
    ["{ workers = { min = 3, max = 2 } }"] = "workers.min",
    ["{ reason = {} }"] = "reason must be a string",
  } do
    it("is refused if it is " .. value, function()
      assert.matches("bad decision: .*" .. cause, failure("return " .. value))
    end)
  end

  it("is read without running its metamethods", function()
    local body = "return setmetatable({ max = 3 }, { __index = error, __pairs = error })"
    assert.equal(3, running(body):step().max)
  end)
end)

describe("parameters", function()
  it("must be plain, finite in depth and bounded in size", function()
    local loop, wide = {}, {}
    loop.self = loop
    for _ = 1, 14 do
      wide = { wide, wide, wide, wide, wide, wide, wide, wide }
    end
    assert.matches("p.a.f is a function", select(2, literal({ a = { f = print } }, "p")))
    assert.matches("contains itself", select(2, literal(loop, "p")))
    assert.matches("larger than 256 kB", select(2, literal(wide, "p")))
  end)
end)
