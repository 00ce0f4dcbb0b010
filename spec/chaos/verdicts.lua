-- Judges each job's report against the faults that were injected while it ran.

local faults = require "spec.chaos.faults"
local jobs = require "spec.chaos.jobs"

local unpack = table.unpack or unpack

local verdicts = {}

--- For this long after a fault, connections may still be found dead and connects may still be backing off.
verdicts.AFTERMATH = 3

local NO_CONNECTION = { timeout = true, overloaded = true, unavailable = true }
local BLOCKED = { ["55P03"] = true, timeout = true, query_timeout = true }
local REFUSED_ROW = { ["22012"] = true, ["23514"] = true, unexpected_rows = true }
-- What a lost or silent server can cause. No fault explains another code.
local BROKEN =
  { connection_lost = true, gap = true, query_timeout = true, ["57P01"] = true, ["57P02"] = true }

local function overlaps(fault, job, aftermath)
  return fault.from <= job.ended and job.began <= fault.to + aftermath
end

local function reaches(fault, job)
  local scope = fault.scope
  if scope.pool and scope.pool ~= job.pool then
    return false
  elseif scope.clients then
    return scope.clients[job.client] and overlaps(fault, job, 0)
  end
  return overlaps(fault, job, verdicts.AFTERMATH)
end

-- Whether the job met a fault of the server or the network, and whether it met a kill.
local function exposure(job, struck)
  local broken, killed = false, job.report.killed
  for _, fault in ipairs(struck) do
    if reaches(fault, job) then
      broken, killed = broken or not fault.scope.clients, killed or fault.scope.clients ~= nil
    end
  end
  return broken, killed
end

local function note_success(job, struck, broken, tally)
  tally:count("succeeded", job.work)
  if not broken then
    tally:count("succeeded in the calm", job.work)
  end
  if job.way then
    tally:count("locks free after", job.way)
    tally:count("locks freed from", job.holder or "task")
  else
    tally:count("succeeded in", job.place)
  end
  if job.report.note then
    tally:count("seen", job.report.note)
  end
  local lasted = job.work == "slow" and job.think * (job.rows - 1) or 0
  if lasted >= jobs.LONG then
    for _, fault in ipairs(struck) do
      if overlaps(fault, { began = job.ended - lasted, ended = job.ended }, 0) then
        tally:count("slow transactions outlived", fault.name)
      end
    end
  end
end

-- The group under which a failure is counted, if something explains it.
local function excuse(job, broken, killed)
  local code = job.report.code
  if job.spoiled and REFUSED_ROW[code] then
    return "failed on a bad row"
  elseif killed and code == "cancelled" then
    return "failed by a kill"
  elseif job.impatient and (NO_CONNECTION[code] or code == "query_timeout") then
    return "failed by a short deadline"
  elseif broken and (BROKEN[code] or NO_CONNECTION[code]) then
    return "failed by a fault"
  elseif job.pool == "fleet" and (code == "timeout" or code == "overloaded") then
    return "refused by the budget"
  end
end

local function audit_of(report)
  if report.followed and BLOCKED[report.code] then
    return "held against the next handler"
  end
  return NO_CONNECTION[report.code] and "refused with no fault" or "ended with no fault"
end

--- Counts the job, or reports a problem. `struck` must have every fault up to the job's end.
function verdicts.judge(job, struck, tally)
  local report = job.report
  local broken, killed = exposure(job, struck)
  if report.crashed then
    tally:problem("crash", job, report.crashed)
  elseif report.lost then
    tally:problem("no answer", job, report.lost)
  elseif report.wrong then
    tally:problem("not whole", job, report.wrong)
  elseif report.dropped then
    tally:count("dropped by", job.drop)
    tally:count("dropped in", job.place)
  elseif report.ok and job.spoiled then
    tally:problem("not whole", job, "it succeeded in spite of its bad row")
  elseif report.ok then
    note_success(job, struck, broken, tally)
  elseif excuse(job, broken, killed) then
    tally:count(excuse(job, broken, killed), job.work)
  else
    tally:problem(audit_of(report), job, ("%s: %s"):format(report.code, report.message))
  end
end

--- What a run must have met, so that no audit passes for lack of cases.
verdicts.REQUIRED = {
  faults = faults.NAMES,
  ["succeeded in the calm"] = jobs.WORK,
  ["succeeded in"] = { "process", unpack(jobs.PLACES) },
  ["failed on a bad row"] = { "atomic", unpack(jobs.BULK) },
  ["failed by a kill"] = { "transaction", unpack(jobs.BULK) },
  ["failed by a short deadline"] = { "transaction", "stream", "copy_out", "copy_in", "batch", "script" },
  ["failed by a fault"] = { "transaction", "shared", "listen", "slow" },
  ["refused by the budget"] = { "slow" },
  ["slow transactions outlived"] = { "members joining", "reloads", "pools leaving the budget" },
  ["dropped by"] = jobs.DROPS,
  ["dropped in"] = { "handler", "coroutine", "iterator", "thread", "task" },
  ["locks free after"] = jobs.WAYS,
  ["locks freed from"] = jobs.HOLDERS,
  seen = { "queries shared a connection" },
}

return verdicts
