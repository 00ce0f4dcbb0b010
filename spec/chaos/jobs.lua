-- What the clients ask for. A job is a plain table, which app/ carries out and verdicts.lua judges:
--   work, place, pool, rows   what runs where. A job with `way` and `holder` leaves a transaction instead
--   writes                    how many entries it makes, all or none
--   and at most one mishap of its own: `spoiled` (a row that the server refuses), `impatient` (a deadline of
--   milliseconds), `kill_after` (an operator's kill), or `drop` (its request is aborted, exits or kills its thread)

local unpack = table.unpack or unpack

local jobs = {}

jobs.ACCOUNTS = 200
--- A slow transaction of this many seconds outlasts a budget's claim.
jobs.LONG = 11

jobs.BULK = { "stream", "copy_out", "copy_in", "batch", "script" }
jobs.WORK = { "transaction", "atomic", "statement", "shared", "listen", "slow", "visit", unpack(jobs.BULK) }
jobs.PLACES = { "handler", "coroutine", "iterator", "thread", "around_subrequests", "task" }
jobs.DROPS = { "abort", "exit", "kill" }
jobs.HOLDERS = { "handler", "coroutine", "suspended", "thread", "thread_coroutine" }
jobs.WAYS = {
  "exec",
  "named_exec",
  "error_page",
  "rewrite",
  "next_phase",
  "subrequest",
  "kill",
  "exit",
  "abort",
  "task",
}

-- So long that no load on the machine explains its passing.
local PATIENCE = 20
local ROWS = { stream = 6000, copy_out = 6000, copy_in = 3000, batch = 2400, script = 8 }
local MISHAPS = { "none", "none", "none", "spoiled", "impatient", "kill", "kill", "drop", "drop" }
local PATHS = {
  rewrite = "/hold_in_rewrite",
  next_phase = "/hold_in_access",
  subrequest = "/after_subrequest",
  task = "/after_task",
}

local function new(work, dice)
  local pause = dice:roll() < 0.7 and dice:roll(0.001, 0.01) or nil
  return { work = work, pool = "bank", place = dice:deal(jobs.PLACES), deadline = PATIENCE, pause = pause }
end

local function add_mishap(job, dice, mishap)
  if mishap == "spoiled" and ROWS[job.work] then
    job.spoiled = dice:whole(1, job.rows)
  elseif mishap == "spoiled" and job.work == "atomic" then
    job.spoiled = 1
  elseif mishap == "impatient" then
    job.impatient, job.deadline = true, dice:roll(0.001, 0.03)
  elseif mishap == "kill" and job.pool == "bank" then
    job.kill_after = dice:roll(0, job.pause and 0.02 or 0.005)
  elseif mishap == "drop" and job.place ~= "around_subrequests" then -- nginx refuses an exit under a subrequest
    job.drop, job.drop_after = dice:deal(jobs.DROPS), dice:roll(0.001, 0.02)
  end
  return job
end

--- Each gives a client's next job, from its dice and the time that is left.
jobs.plans = {}

function jobs.plans.transfer(dice)
  local job = new(dice:pick { "transaction", "atomic", "statement" }, dice)
  job.writes, job.amount, job.from = 1, dice:whole(1, 99), dice:whole(1, jobs.ACCOUNTS)
  job.to = (job.from + dice:whole(0, jobs.ACCOUNTS - 2)) % jobs.ACCOUNTS + 1
  job.pool = job.work == "statement" and dice:pick { "bank", "narrow" } or "bank"
  return add_mishap(job, dice, dice:deal(MISHAPS))
end

function jobs.plans.bulk(dice)
  local job = new(dice:deal(jobs.BULK), dice)
  job.rows, job.in_transaction = dice:whole(2, ROWS[job.work]), dice:roll() < 0.3
  job.writes = job.work ~= "stream" and job.work ~= "copy_out" and job.rows or nil
  return add_mishap(job, dice, dice:deal(MISHAPS))
end

function jobs.plans.process(dice)
  local job = jobs.plans.bulk(dice)
  job.place, job.drop = "process", nil
  return job
end

function jobs.plans.shared(dice)
  local job = new("shared", dice)
  job.pool, job.place, job.rows, job.odd_one = "narrow", "handler", 12, dice:whole(1, 24)
  add_mishap(job, dice, dice:deal(MISHAPS))
  -- Even with no cistern, nginx can hang a request that kills a thread which has threads of its own.
  job.drop = job.drop == "kill" and "exit" or job.drop
  return job
end

function jobs.plans.listen(dice)
  local job = new("listen", dice)
  job.rows, job.pause = 100, dice:roll(0.01, 0.08)
  return add_mishap(job, dice, dice:roll() < 0.25 and "drop")
end

function jobs.plans.leave(dice)
  local job = new("leave", dice)
  job.place, job.way, job.writes = nil, dice:deal(jobs.WAYS), 1
  job.holder, job.path = job.way ~= "task" and dice:deal(jobs.HOLDERS) or nil, PATHS[job.way] or "/hold"
  return job
end

function jobs.plans.slow(dice, time_left)
  local job = new("slow", dice)
  job.pool, job.place, job.deadline, job.acquire_timeout = "fleet", "handler", nil, 3
  job.rows, job.writes, job.think = 3, 3, math.min(dice:roll(5.5, 8), time_left / 2)
  return job
end

-- A member of its own, whose only connection is in the transaction.
function jobs.plans.slow_process(dice, time_left)
  local job = jobs.plans.slow(dice, time_left)
  job.place = "process"
  return job
end

function jobs.plans.visit(dice)
  local job = new("visit", dice)
  job.pool, job.place, job.deadline, job.acquire_timeout = "fleet", "process", nil, 1
  job.think, job.ending = dice:roll(0.5, 3), dice:pick { "close", "exit", "return" }
  return job
end

return jobs
