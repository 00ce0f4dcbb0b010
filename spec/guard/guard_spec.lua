local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local judge = require "cistern.guard.judge"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local server = postgres.start { settings = { max_connections = 23 } }

local function command(rules, ...)
  return process.lua {
    paths.root .. "/lua/bin/cistern",
    "guard",
    process.file("rules.lua", rules),
    "--url",
    server.url,
    ...,
  }
end

local function once(rules, ...)
  local result = process.run(command(rules, "--once", "--json", ...))
  result.lines = {}
  for line in result.output:gmatch "[^\n]+" do
    result.lines[#result.lines + 1] = cjson.decode(line)
  end
  return result
end

describe("cistern guard", function()
  local clients = {}

  -- A psql that runs a statement, and then never closes its connection.
  local function leak(application, sql, parameters)
    parameters = parameters or {}
    parameters.application_name = application
    local condition = ("application_name = '%s' and query <> ''"):format(application)
    local before = server:sessions(condition)
    clients[#clients + 1] = process.spawn {
      postgres.program "psql",
      "--no-psqlrc",
      "-c",
      sql or "select 1",
      "-c",
      "\\! exec sleep 120",
      server:url_with(parameters),
      stop_signal = "KILL",
    }
    if not parameters.replication then
      eventually(function()
        return server:sessions(condition .. " and (state <> 'active' or wait_event = 'PgSleep')")
          == before + 1
      end)
    end
  end

  after_each(function()
    while #clients > 0 do
      process.kill(-table.remove(clients).pid, "KILL")
    end
    server:sql "select pg_terminate_backend(pid, 10000) from pg_stat_activity where client_port is not null and pid <> pg_backend_pid()"
  end)

  it("only reports, unless a rule says to terminate", function()
    leak "cron"
    local result = once [[return { { name = "jobs", application = "cr*", max_idle = 0 } }]]
    assert.equal(1, result.status, result.errors)
    assert.same(
      { "violation", "jobs", "max_idle", "127.0.0.1" },
      { result.lines[1].action, result.lines[1].rule, result.lines[1].broke, result.lines[1].address }
    )
    result =
      once([[return { { application = "cron", deny = true, on_violation = "terminate" } }]], "--dry-run")
    assert.equal("would terminate", result.lines[1].action)
    assert.equal(1, server:sessions "application_name = 'cron'")
    assert.equal(0, once([[return { { application = "cron", max_idle = "1h" } }]]).status)
  end)

  it("ends a leaking psql as it watches, and reports a lasting violation once", function()
    local guard = process.spawn(command(
      [[return {
      { application = "cron", max_idle_in_transaction = "300ms", on_violation = "terminate" },
      { application = "stranger", deny = true },
    }]],
      "--interval",
      "50ms"
    ))
    leak "stranger"
    leak "cron"
    clients[#clients + 1] = process.spawn {
      postgres.program "psql",
      "-X",
      "-c",
      "begin",
      "-c",
      "\\! exec sleep 120",
      server:url_with { application_name = "cron" },
    }
    eventually(function()
      return guard:output():find 'terminated: pid %d+, user "%w+", application "cron".*idle in transaction'
    end)
    guard:stop()
    eventually(function()
      return server:sessions "application_name = 'cron'" == 1
    end)
    assert.equal(1, select(2, guard:output():gsub("not allowed", "")))
  end)

  it("applies the first rule that matches by address, and takes the excess from the longest idle", function()
    leak("batch", "select 'oldest'")
    leak("batch", "select pg_sleep(100)")
    leak("batch", "select 'newest'")
    local result = once [[return {
      { address = "local", deny = true },
      { address = "2001:db8::/32", deny = true },
      { address = "127.0.0.0/8", application = "batch", max = 2, per = "address", on_violation = "terminate" },
      { application = "batch", deny = true },
    }]]
    assert.equal(1, #result.lines, result.output)
    eventually(function()
      assert.same(
        { 2, 0 },
        { server:sessions "application_name = 'batch'", server:sessions "query ~ 'oldest'" }
      )
    end)
  end)

  it("reclaims the longest idle above the warning level, and only down to it", function()
    for index = 1, 4 do
      leak("idler", "select " .. index)
    end
    local rules = [[return { warn_at = %s, { reclaim_after = 0, on_violation = "terminate" } }]]
    assert.equal(0, once(rules:format(0.5)).status)
    assert.equal("warning", once(rules:format(0.16)).lines[1].action) -- 3 of 20, the guard among them
    eventually(function()
      assert.same(
        { 2, 2 },
        { server:sessions "application_name = 'idler'", server:sessions "query in ('select 3', 'select 4')" }
      )
    end)
  end)

  it("never touches replication or background processes", function()
    leak("replica", "IDENTIFY_SYSTEM", { replication = "database" })
    local others =
      "select count(*) from pg_stat_activity where backend_type in ('walsender', 'checkpointer', 'autovacuum launcher', 'logical replication launcher')"
    eventually(function()
      return server:number "select count(*) from pg_stat_activity where backend_type = 'walsender'" == 1
    end)
    local before = server:number(others)
    local result =
      once [[return { { application = "observer" }, { deny = true, on_violation = "terminate" } }]]
    assert.same({ 0, "" }, { result.status, result.output })
    assert.equal(before, server:number(others))
  end)

  it("says when its role cannot see or end sessions", function()
    server:sql "create role watcher login password 'secret'"
    leak "cron"
    local rules, url =
      [[return { { application = "cron", deny = true, on_violation = "terminate" } }]],
      server:url_with { user = "watcher", password = "secret" }
    assert.matches("pg_read_all_stats", once(rules, "--url", url).lines[1].reason)
    server:sql "grant pg_read_all_stats to watcher"
    assert.equal("cannot terminate", once(rules, "--url", url).lines[1].action)
  end)

  it("refuses bad rules by cause", function()
    for rules, cause in pairs {
      ["return { { max_idel = 1 } }"] = 'rule 1: unknown key "max_idel"; did you mean "max_idle"',
      ["return { {}, { address = '10.0.0.0/33' } }"] = 'rule 2: "10.0.0.0/33" is a malformed range',
      ["return { { address = 'db.example' } }"] = "not an address",
      ["return { { max_idle = -1 } }"] = "negative",
      ["return { { on_violation = 'kill' } }"] = "log, terminate",
      ["return { user = 'cron' }"] = "rules are a list",
      ["return {}"] = "no rules",
      ["return {"] = "rules.lua:1",
      ["os.exit(0)"] = "'os'",
    } do
      local result = once(rules)
      assert.equal(2, result.status)
      assert.matches(cause, result.errors, 1, true)
    end
  end)

  it("accepts the example", function()
    assert.equal(4, #assert(require("cistern.guard.rules")(paths.root .. "/examples/guard/rules.lua")))
  end)

  it("does not judge a session that has yet to say who it is", function()
    local rules = { { user = "^app$" }, { deny = true, on_violation = "terminate" } }
    local function nameless(pid, state)
      return { pid = pid, user = "", state = state, state_for = 0, age = 0 }
    end
    local findings = judge(rules, { nameless(1, "starting"), nameless(2, ""), nameless(3, "idle") }, 0)
    assert.same({ 1, 3 }, { #findings, findings[1].session.pid })
  end)

  it("does not let a session that is only reported stand in for one that may be ended", function()
    local rules = { { user = "^a$", reclaim_after = 1 }, { reclaim_after = 1, on_violation = "terminate" } }
    local function idle(pid, user, seconds)
      return { pid = pid, user = user, state = "idle", state_for = seconds, age = seconds }
    end
    local findings = judge(rules, { idle(1, "b", 5), idle(2, "a", 9), idle(3, "b", 7) }, 1)
    assert.same({ 2, 2, 3 }, { #findings, findings[1].session.pid, findings[2].session.pid })
  end)
end)
