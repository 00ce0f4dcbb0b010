-- What `cistern check` finds in a script's branches, and what it must leave alone.
local check = require "cistern.check"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"
local testing = require "cistern.policy.testing"

local NOW = assert(testing.time "2026-11-01 12:00")

-- The body starts on line 2.
local function run(body, setup, top)
  local text = ("%s return function(s)\n%s\nend"):format(top or "", body)
  local path = process.file("policy.lua", text)
  return assert(check.run(path, tables.merge({ params = {} }, setup or {}), NOW))
end

local function failures(...)
  return table.concat(run(...).failures, "\n")
end

describe("a check", function()
  -- BUG raises, so only a sample that takes the branch can find it.
  for name, case in pairs {
    ["a named client"] = "if s.clients.checkout and s.clients.checkout.waiting > 500 then BUG end",
    ["a name with a space"] = "for name in pairs(s.clients) do if name == 'mobile app' then BUG end end",
    ["a name that is a path"] = "local c = s.clients['/api/pay']\nif c and c.waiting > 3 then BUG end",
    ["a client that is no kind"] = "for name in pairs(s.clients) do if not s.kinds[name] then BUG end end",
    ["a named client in a stall"] = "if s.clients.a and s.clients.a.rejected > 0 and s.throughput == 0 then BUG end",
    ["a time inside a window"] = {
      "return calendar(s)",
      [[local calendar = require("cistern.policy").calendar { { from = "03-08 10:00", to = "03-08 14:00",
        use = function(s) if os.date("!%H:%M") == "13:45" then BUG end end } }]],
    },
    ["a name that is put together"] = "local c = s.clients['tenant-' .. 7]\nif c and c.violations > 2 then BUG end",
    ["a name that is compared"] = "for name, k in pairs(s.kinds) do if name == 'orders' and k.mixed then BUG end end",
    ["a name's pattern"] = "for name in pairs(s.clients) do if name:find '^report%-%d+$' then BUG end end",
    ["a table of names"] = {
      "for name, c in pairs(s.clients) do if MOST[name] and c.busy > MOST[name] then BUG end end",
      "local MOST = { exports = 6 }",
    },
    ["two kinds and a narrow range"] = [[local a, b = s.kinds.browse, s.kinds.order
      if a and b and a.arrival_rate > 1200 and a.arrival_rate < 1300 and b.hold_mean > 0.75 and b.timeouts == 7 then BUG end]],
    ["a threshold with a name"] = { "local w = s.wait_p99\nif w > SLOW then BUG end", "local SLOW = 7000" },
    ["a larger pool"] = "if s.kinds.a and s.kinds.a.busy > 40 then BUG end",
    ["a key"] = "for _, k in ipairs(s.keys) do if k.key == 'sku 9' and k.refused > 100 then BUG end end",
    ["a replica"] = "for _, r in ipairs(s.replicas) do if r.state == 'lagging' and r.lag > 20 then BUG end end",
    ["many keys"] = "if #s.keys >= 5 then BUG end",
    ["a blocker"] = [[local b = s.locks and s.locks.blockers[2]
      if b and b.application == "migrate" and b.state == "idle in transaction" and b.idle_for > 90 then BUG end]],
    ["a budget that was not given"] = "if s.fleet and s.fleet.members > 100 and s.fleet.share < 3 then BUG end",
    ["workers that were not given"] = "if s.workers and s.workers.queued > 900 then BUG end",
    ["an operator's pause"] = "if s.paused and s.server and s.server < 5 then BUG end",
    ["an operator's switch"] = "if s.params.panic then BUG end",
    ["an operator's choice"] = "if s.params.mode == 'strict' and s.waiting > 3 then BUG end",
    ["an hour of the day"] = "local t = os.date('!*t')\nif t.hour == 3 and t.month == 7 then BUG end",
    ["a date"] = "if s.time > os.time { year = 2027, month = 2, day = 3 } then BUG end",
    ["a count of runs"] = {
      "if s.clients.a and s.clients.a.rejected > 9 then n = n + 1 else n = 0 end\nif n > 300 then BUG end",
      "local n = 0",
    },
    ["a long wait"] = {
      "since = s.errors > 70 and (since or s.time) or nil\nif since and s.time - since > 15 * 60 then BUG end",
      "local since",
    },
    ["calm after a storm"] = {
      [[if s.rejected > 800 then storm = storm + 1 elseif storm < 20 then storm = 0 end
      if storm >= 20 and s.waiting == 0 and s.rejected == 0 then BUG end]],
      "local storm = 0",
    },
    ["a named client in a window"] = {
      "return calendar(s)",
      [[local calendar = require("cistern.policy").calendar { { from = "03-08 10:00", to = "03-08 10:05",
        use = function(s) if s.clients.vip and s.clients.vip.timeouts > 12 then BUG end end } }]],
    },
  } do
    it("reaches the branch for " .. name, function()
      local body, top = case[1] or case, case[2] or ""
      assert.matches(
        "policy.lua:%d: found",
        failures((body:gsub("BUG", "error 'found'")), nil, (top:gsub("BUG", "error 'found'")))
      )
    end)
  end

  it("says which sample failed, with no more facts than it takes, and the same each time", function()
    local body =
      "local c = s.clients.checkout\nif s.errors >= 0 and c and c.waiting == 77 then return { maxx = 1 } end"
    local found = failures(body):gsub("/%S*%-", "")
    assert.equal(
      'with the kind "checkout" at waiting = 77: policy.lua:3: bad decision: a policy cannot set "maxx"; did you mean "max"?',
      found
    )
    assert.equal(found, (failures(body):gsub("/%S*%-", "")))
  end)

  it("refuses a field that no sample has, at any depth, with its line and the nearest name", function()
    local found = failures(
      [[local function get(t, name) return t and t[name] end
      get(s, "wating")
      get(s.clients.checkout, "arrival_rate")
      for _, kind in pairs(s.kinds) do pcall(get, kind, "hold_maen") end
      get(s.keys[1], "refusals")
      get(s.locks, "longst")
      get(s.locks and s.locks.blockers[1], "relaton")
      get(s.configured, "querytimeout")
      get(s.fleet, "shares")
      for _ in ipairs(s.kinds) do end]],
      { budget = 10 }
    )
    for _, expected in ipairs {
      ':2: no sample has s.wating; did you mean "waiting"?',
      ":2: no sample has s.clients[NAME].arrival_rate;",
      's.kinds[NAME].hold_maen; did you mean "hold_mean"?',
      's.keys[N].refusals; did you mean "refused"?',
      's.locks.longst; did you mean "longest"?',
      's.locks.blockers[N].relaton; did you mean "relation"?',
      's.configured.querytimeout; did you mean "query_timeout"?',
      's.fleet.shares; did you mean "share"?',
      ":11: no sample has s.kinds[1]: it is by name",
    } do
      assert.matches(expected, found, 1, true)
    end
  end)

  it("refuses one in a branch that nothing reaches, and names the lines that it never ran", function()
    local report = run [[local c = s.clients.a
      if s.busy < 0 then
        print(c.wait_p99)
        return { max = s.locks.blocked }
      end
      for _, s in ipairs {} do end
      assert(not s.down)]]
    assert.same({ 4, 5 }, report.unreached)
    assert.matches("^failing: [^\n]*:8: [^\n]*$", table.concat(report.failures, "\n"))
    assert.equal(1, #report.failures) -- `s` is bound twice, so its text proves nothing
    local found = failures "local c = s.clients.a\nif s.busy < 0 then\nprint(c.wait_p99, s.locks.blocked) end"
    assert.matches(":4: no sample has s.clients[NAME].wait_p99", found, 1, true)
    assert.matches(":4: no sample has s.locks.blocked", found, 1, true)
  end)

  it("counts lines as the file has them, whatever its endings, comments and strings", function()
    local top =
      "\239\187\191#!lua\r\n--[==[ and\r\nor ]==] local text = [[\r\nthen]] .. 'a\\' or \\\r\n' .. 0x1F .. ''"
    assert.matches(
      "policy.lua:6: no sample has s.foo",
      failures("return s.busy > 1 and s.foo or nil", nil, top:gsub("0x1F", "(0x1F)"))
    )
  end)

  it("refuses an unguarded use of what is nil at times", function()
    for body, expected in pairs {
      ["if s.waiting > 9 then return { max = s.clients.web.busy + 1 } end"] = "field 'web'",
      ["for _, b in ipairs(s.locks and s.locks.blockers or {}) do x = b.pid + 1 end"] = "field 'pid'",
      ["return { max = s.fleet.share }"] = "s.fleet is nil without %-%-budget",
    } do
      assert.matches(expected, failures(body))
    end
  end)

  it("notes what nginx's Lua lacks", function()
    local notes = run("return { max = (math.tointeger or math.floor)(4) }").notes
    local note = "line 2 uses math.tointeger, which the LuaJIT in nginx lacks"
    assert.same({ _VERSION == "Lua 5.4" and note or nil }, notes)
  end)

  it("counts the size that a branch asks for, and says which", function()
    local report = run "if s.clients.batch and s.clients.batch.timeouts == 9 then return { max = 60 } end"
    assert.same({ connections = 60, where = 'with the kind "batch" at timeouts = 9' }, report.peak)
  end)

  it("refuses a decision that the pool would", function()
    for decision, expected in pairs {
      ["budget = 50"] = "it sets budget, and the pool has no budget; if it has one, give %-%-budget",
      ["workers = { max = 2 }"] = "no `workers` option",
      ["max = 4, clients = { a = { reserve = 3 }, b = { reserve = 2 } }"] = "reserves add up to 5",
      ["clients = { a = { reserve = 1, deny = true } }"] = "denied client cannot have a reserve",
    } do
      assert.matches(
        ":2: bad decision: .*" .. expected,
        failures(("if s.down then return { %s } end"):format(decision))
      )
    end
    assert.equal("", failures("return { budget = 50, workers = { max = 2 } }", { budget = 9, workers = 1 }))
  end)

  for name, body in pairs({
    ["what is nil at times, with a guard"] = [[local b = s.locks and s.locks.blockers[1]
      local known = s.server or s.peers or s.fleet or s.workers or s.clients.x or s.kinds.y or s.keys[3] or s.params.z
      if b and b.state == "idle in transaction" and b.idle_for > 5 and b.age > 9 then return { reason = b.statement } end
      if s.fleet and s.configured.budget.total > 5 then return { budget = s.fleet.total } end]],
    ["figures that imply each other"] = [[local worst
      for _, k in pairs(s.kinds) do
        assert(k.arrival_rate <= s.arrival_rate and k.busy <= s.busy and (k.throughput > 0) == (k.hold_mean > 0))
        worst = k.waiting > 0 and k or worst
      end
      for name, c in pairs(s.clients) do assert(c.waiting == 0 or s.kinds[name].waiting == c.waiting) end
      assert(s.waiting == 0 or worst and s.oldest_wait > 0)
      assert(s.busy + s.idle + s.connecting == s.total and s.total <= s.limit and s.utilization <= 1)
      assert(s.wait_p50 <= s.wait_p99 and s.interval > 0 and s.min <= s.max)
      if s.throughput > 0 then return { max = 1 + 1 / s.hold_mean + 1 / s.concurrency } end]],
    ["parameters whose type it cannot know"] = [[if s.params.sale then return { max = s.params.sizes.peak } end
      return { max = s.params.most or 8, acquire_timeout = s.params.wait or "1s" }]],
    ["fields that the script adds itself"] = "s.load = s.busy + s.waiting\nreturn { max = s.load + 1 }",
  }) do
    it("passes " .. name, function()
      assert.equal("", failures(body))
    end)
  end
end)
