-- The chaos run's audits can fail: each is shown what a faulty pool would give it.

local books = require "spec.chaos.books"
local health = require "spec.chaos.health"
local new_tally = require "spec.chaos.tally"
local perform = require("spec.chaos.app.work").perform
local postgres = require "spec.support.postgres"
local verdicts = require "spec.chaos.verdicts"

local function job(fields)
  local made =
    { id = 1, work = "transaction", place = "handler", pool = "bank", client = "a", began = 10, ended = 11 }
  for name, value in pairs(fields) do
    made[name] = value
  end
  return made
end

local function giving(list)
  return function()
    return table.remove(list, 1)
  end
end

describe("a chaos job", function()
  local function stream(...)
    local rows = {}
    for i, n in ipairs { ... } do
      rows[i] = { job = 1, n = n }
    end
    return perform({ stream = giving { { next = giving(rows) } } }, job { work = "stream", rows = 3 })
  end

  it("finds a stream that is cut short, or out of order", function()
    assert.same({ ok = true }, stream(1, 2, 3))
    assert.matches("is 2, not 3", stream(1, 2).wrong)
    assert.matches("is 3, not 2", stream(1, 3, 2).wrong)
  end)

  it("finds a COPY that is cut short", function()
    local pool = {}
    function pool.copy_out(_, _, sink)
      sink("1\t1\t" .. ("x"):rep(60) .. "\n")
      return { affected = 1 }
    end
    assert.same({ ok = true }, perform(pool, job { work = "copy_out", rows = 1 }))
    assert.matches("is 1, not 2", perform(pool, job { work = "copy_out", rows = 2 }).wrong)
  end)

  it("finds another caller's answer", function()
    local report = perform({ query = giving { { { job = 2 } } } }, job { work = "statement" })
    assert.matches("is 2, not 1", report.wrong)
  end)

  it("finds a notification that is lost with no gap", function()
    local function listen(lost, gap)
      local found = {}
      for n = 1, 20 do
        found[#found + 1] = n ~= lost and { payload = tostring(n) } or gap
      end
      local listener = { wait = giving(found), close = giving {} }
      return perform(
        { listen = giving { listener }, query = giving { {}, {} } },
        job { work = "listen", rows = 20 }
      )
    end
    assert.same({ ok = true }, listen())
    assert.equal("gap", listen(5, { gap = true, reason = "lost" }).code)
    assert.matches("skipped", listen(5).wrong)
  end)
end)

describe("a chaos verdict", function()
  local function failed_audit(fields, fault)
    local tally = new_tally()
    verdicts.judge(job(fields), { fault }, tally)
    return (next(tally.audits))
  end

  local function at(time, scope)
    return { name = "fault", from = time, to = time, scope = scope or {} }
  end

  it("excuses a lost connection only by a fault at that time, in that pool", function()
    local lost = { report = { code = "connection_lost" } }
    assert.is_nil(failed_audit(lost, at(10.5)))
    assert.is_nil(failed_audit(lost, at(9, { pool = "bank" })))
    assert.equal("ended with no fault", failed_audit(lost))
    assert.equal("ended with no fault", failed_audit(lost, at(11.1)))
    assert.equal("ended with no fault", failed_audit(lost, at(9.9 - verdicts.AFTERMATH)))
    assert.equal("ended with no fault", failed_audit(lost, at(10.5, { pool = "fleet" })))
    assert.equal("ended with no fault", failed_audit(lost, at(10.5, { clients = {} })))
  end)

  it("excuses a connection that was taken back only by a kill of that client", function()
    local taken = { report = { code = "cancelled" } }
    assert.is_nil(failed_audit(taken, at(10.5, { clients = { a = true } })))
    assert.equal("ended with no fault", failed_audit(taken, at(10.5, { clients = { b = true } })))
    assert.equal("ended with no fault", failed_audit(taken, at(10.5)))
  end)

  it("excuses no held lock, lost answer, wrong result or accepted bad row", function()
    for audit, fields in pairs {
      ["held against the next handler"] = { report = { code = "55P03", followed = true } },
      ["no answer"] = { report = { lost = "closed" } },
      ["not whole"] = { report = { ok = true }, spoiled = 1 },
      crash = { report = { crashed = "status 139" } },
    } do
      assert.equal(audit, failed_audit(fields, at(10.5)))
    end
    assert.equal("not whole", failed_audit({ report = { wrong = "short" } }, at(10.5)))
  end)

  it("names what never happened", function()
    local tally = new_tally()
    tally:count("faults", "cuts")
    assert.same({ "faults: kills" }, tally:missing { faults = { "cuts", "kills" } })
  end)

  it("takes a dead worker and a sanitizer's report for a crash", function()
    assert.equal("crash", health.audit_of "[alert] 1#1: worker process 2 exited on signal 11")
    assert.equal("crash", health.audit_of "==2==ERROR: AddressSanitizer: heap-use-after-free")
    assert.equal("crash", health.audit_of "core/pg/rows.c:10:5: runtime error: signed integer overflow")
    assert.is_nil(health.audit_of "[notice] 1#1: worker process 2 exited with code 0")
  end)
end)

describe("the chaos run's books", function()
  local database = postgres.shared()
  database:sql(books.SCHEMA)

  local function holds(report, entries)
    local tally = new_tally()
    database:sql(("insert into entries (job, n) select 1, unnest('{%s}'::int[])"):format(entries))
    books.audit(database, { job { writes = 2, report = report } }, tally)
    assert.equal(0, database:number "select count(*) from entries")
    return next(tally.audits) == nil
  end

  it("want all of a success, none of a rollback, and all or none of the rest", function()
    for entries, wanted in pairs {
      ["1,2"] = { true, false, false, true },
      [""] = { false, true, true, true },
      ["1"] = { false, false, false, false },
      ["2,2"] = { false, false, false, false },
      ["1,2,1,2"] = { false, false, false, false },
    } do
      local found = { holds({ ok = true }, entries) }
      for _, outcome in ipairs { "rolled_back", "not_sent", "unknown" } do
        found[#found + 1] = holds({ outcome = outcome }, entries)
      end
      assert.same(wanted, found, entries)
    end
  end)

  it("find half a transfer", function()
    database:sql "select transfer(1, 1, 2, 5)"
    local tally = new_tally()
    books.audit(database, { job { writes = 1, report = { ok = true } } }, tally)
    assert.same({}, tally:problems())
    database:sql "update accounts set balance = balance - 5 where id = 1"
    assert.is_false(holds({ ok = true }, "1,2"))
    database:sql "update accounts set balance = balance + 5 where id = 1"
  end)
end)
