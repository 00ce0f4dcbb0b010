local lfs = require "lfs"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local EXAMPLES = paths.root .. "/examples/policies/"

local function check_now(...)
  return process.run(process.lua { paths.root .. "/lua/bin/cistern", "check", ... })
end

-- A later --at takes the place of this one.
local function check(...)
  return check_now("--at", "2026-11-01 00:00", ...)
end

local function script(body)
  return process.file("policy.lua", "return function(s)\n" .. body .. "\nend")
end

describe("cistern check", function()
  local examples = 0
  for name in lfs.dir(EXAMPLES) do
    if name:find("%.lua$") then
      examples = examples + 1
      it("passes examples/policies/" .. name .. " with nothing to note", function()
        local result = check(EXAMPLES .. name)
        assert.same({ 0, "" }, { result.status, result.errors })
        assert.matches("\n  saturated +%d+ +%d+ +%S", result.output)
        assert.not_matches("Note:", result.output)
      end)
    end
  end
  assert(examples > 0, "there is no example to check")

  it("lists windows in local time and UTC, and adds sizes up across processes", function()
    local output = check(EXAMPLES .. "double-11.lua", "--at", "2026-11-01 12:00", "--processes", "48").output
    local times = "Asia/Shanghai  2026-11-10 23:50  2026-11-11 02:00  2026-11-10 15:50  2026-11-10 18:00"
    assert.matches(times, output, 1, true)
    assert.matches("double 11 midnight, idle +32 +48 +1536 +2304", output)
    assert.matches("reach 2304 connections", output)
  end)

  it("fails on a policy that does not load, that fails in one situation, or that takes too much", function()
    for cause, result in pairs {
      ["policy.lua:2: unexpected symbol"] = check(script "x = = 1"),
      ["idle: .*policy.lua:2: .*server"] = check(script "return { max = s.server + 1 }"),
      ["stalled: .*max is infinite"] = check(
        script "return { max = s.waiting > 0 and 1 / s.hold_mean or 2 }"
      ),
      ["jammed: .*policy.lua:2: .*cap"] = check(script "if s.keys[1] then return s.keys[1].cap + 1 end"),
      ["stalled: .*policy.lua:2: .*age"] = check(
        script "for _, b in ipairs(s.locks and s.locks.blockers or {}) do x = b.age + 1 end"
      ),
      ["120 connections are more than"] = check(script "", "--processes", "12", "--max-connections", "100"),
    } do
      assert.equal(1, result.status)
      assert.matches(cause, result.errors)
    end
  end)

  it("notes a policy that grows in a stall or passes the limit, and what it logs", function()
    local result = check(script "print('hello') return { max = s.max + (s.waiting > 0 and 2 or 0) }")
    assert.equal(0, result.status)
    for _, note in ipairs { "grows while the database is stalled", "limit of 64", "logs: hello" } do
      assert.matches(note, result.output)
    end
  end)

  it("notes a warm-up that leaves most of a window's connections to be opened in the rush", function()
    local function notes(window)
      local text = 'local policy = require "cistern.policy"\n'
        .. 'return policy.calendar { { name = "sale", from = "01:00", to = "02:00", warm_up = "10m", %s } }'
      local result = check(process.file("policy.lua", text:format(window)))
      assert.equal(0, result.status)
      return result.output:match "Note: [^;]*"
    end
    local note = 'Note: the warm-up of "sale" opens %d of the 48 connections that it may use'
    assert.equal(note:format(2), notes "max = 48")
    assert.equal(note:format(8), notes "min = 8, max = 48")
    assert.is_nil(notes "use = policy.adaptive { min = 8, max = 48 }")
  end)

  it("tries a window whose start another covers, and each of two that share a name", function()
    local function calendar(windows)
      local path =
        process.file("policy.lua", ('return require("cistern.policy").calendar { %s }'):format(windows))
      return check(path, "--max-connections", "30")
    end
    local first = '{ name = "sale", from = "11-11 00:00", to = "11-11 02:00", max = 20 }, '
    for _, second in ipairs {
      '{ name = "day", from = "11-11 01:00", to = "11-11 23:00", max = 40 }',
      '{ name = "sale", from = "12-12 00:00", to = "12-12 02:00", max = 40 }',
    } do
      assert.matches("40 connections are more than", calendar(first .. second).errors)
    end
  end)

  it("checks as of now, unless it is told a time", function()
    local text = [[return require("cistern.policy").calendar {
      { name = "past", from = "%s", to = "%s" }, { name = "ahead", from = "%s", to = "%s" } }]]
    local function day(days)
      return os.date("!%Y-%m-%d %H:%M", os.time() + days * 86400)
    end
    local output = check_now(process.file("policy.lua", text:format(day(-2), day(-1), day(1), day(2)))).output
    assert.matches("\n  ahead +UTC", output)
    assert.not_matches("past", output)
  end)

  it("lines up its columns whatever the windows are called", function()
    local output = check(
      process.file(
        "policy.lua",
        [[return require("cistern.policy").calendar {
        { name = "双十一", from = "01:00", to = "02:00" }, { name = "soldé", from = "03:00", to = "04:00" } }]]
      )
    ).output
    assert.matches("\n  window  time zone", output)
    assert.matches("\n  双十一  UTC", output)
    assert.matches("\n  soldé   UTC", output)
  end)

  it("gives the script parameters and workers", function()
    local path = script "return { max = s.params.peak, reason = 'workers ' .. s.workers.max }"
    assert.matches("idle +2 +7 +workers 3", check(path, "--param", "peak=7", "--workers", "3").output)
  end)

  it("holds the processes to a budget, and to the total that a window gives it", function()
    local function across(window)
      local text = [[local policy = require "cistern.policy"
        return policy.calendar { default = { max = 16 }, { name = "sale", from = "01:00", to = "02:00", %s } }]]
      local path = process.file("policy.lua", text:format(window))
      return check(path, "--processes", "48", "--max-connections", "300", "--budget", "270")
    end
    local result = across "max = 40"
    assert.equal(0, result.status)
    assert.matches("reach 270 connections", result.output)
    assert.matches("saturated +2 +16 +96 +270", result.output)
    assert.matches("400 connections are more than", across("budget = 400").errors)
  end)

  it("refuses a window that sets a budget on a pool that has none, as it loads", function()
    local text =
      'return require("cistern.policy").calendar { { name = "sale", from = "01:00", to = "02:00", budget = 9 } }'
    local result = check(process.file("policy.lua", text))
    assert.same({ 1, "" }, { result.status, result.output })
    assert.matches(
      'policy.lua:1: policy.calendar: window "sale": it sets budget, and the pool has no budget; .*%-%-budget',
      result.errors
    )
  end)

  if paths.runtime == "lua5.4" then -- it takes seconds
    it("visits each of 2,500 windows, and says when there are too many to load", function()
      local function calendar(count)
        local text = [[local windows = { timezone = "Europe/Berlin" }
        for i = 1, %d do
          local day = os.date("!%%Y-%%m-%%d", 1800000000 + i * 86400)
          windows[i] = { name = "w" .. i, from = day .. " 10:00", to = day .. " 11:00", max = i == 2499 and 33 or 12 }
        end
        return require("cistern.policy").calendar(windows)]]
        return check(process.file("policy.lua", text:format(count)), "--max-connections", "30")
      end
      local result = calendar(2500)
      assert.matches("Next windows, of 2500 to come", result.output)
      assert.not_matches("Note:", result.output)
      assert.equal(
        "cistern check: the policy failed\n  33 connections are more than --max-connections 30\n",
        result.errors
      )
      assert.matches(
        "^cistern check: [^\n]*policy.lua:%d+: the script passed its [^\n]*\n$",
        calendar(25000).errors
      )
    end)
  end

  it("tells bad usage from a failed check", function()
    assert.equal(2, check(EXAMPLES .. "none.lua").status)
    assert.equal(2, check(script "", "--at", "tomorrow").status)
    assert.equal(2, check(script "", "--min", "9", "--max", "3").status)
  end)
end)
