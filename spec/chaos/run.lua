-- A chaos run: rounds of a storm and a calm under steady work, with an audit after each round. The seed fixes each
-- client's jobs and the order of the faults; how they interleave is up to the machine.

local books = require "spec.chaos.books"
local clients = require "spec.chaos.clients"
local cqueues = require "cqueues"
local faults = require "spec.chaos.faults"
local health = require "spec.chaos.health"
local levels = require "spec.chaos.levels"
local new_dice = require "spec.chaos.dice"
local new_tally = require "spec.chaos.tally"
local new_world = require "spec.chaos.world"
local process = require "spec.support.process"
local verdicts = require "spec.chaos.verdicts"

-- A run that has not yet met everything, as on a slow machine, goes on for up to this many rounds more.
local SPARE_ROUNDS = 3
local LONGEST_JOB = 150

local function keep_if(list, wanted)
  local kept = {}
  for _, item in ipairs(list) do
    kept[#kept + 1] = wanted(item) and item or nil
  end
  return kept
end

-- Call it only between faults, when the record of them is complete. Writes wait a round, for any late commit.
local function audit(run)
  books.audit(run.world.database, run.writers, run.tally)
  for _, job in ipairs(run.finished) do
    verdicts.judge(job, run.struck, run.tally)
  end
  run.writers = keep_if(run.finished, function(job)
    return job.writes
  end)
  run.finished, run.struck =
    {}, keep_if(run.struck, function(fault)
      return fault.to > process.now() - LONGEST_JOB
    end)
end

local function play_rounds(run, seconds, dice)
  local function record(fault)
    run.tally:count("faults", fault.name)
    table.insert(run.struck, fault)
  end
  local spare = SPARE_ROUNDS + 1
  repeat
    run.clock.rests_at = math.huge
    faults.storm(run.world, dice, record)
    local time_is_up = process.now() + faults.CALM >= run.tally.started + seconds
    -- Slow transactions are then cut to length, so that the end does not wait for them.
    run.clock.rests_at = time_is_up and process.now() + faults.CALM or math.huge
    faults.calm(run.world, dice, record)
    audit(run)
    local missing = run.tally:missing(verdicts.REQUIRED)
    for _, name in ipairs(time_is_up and missing or {}) do
      run.tally:count("still to meet when time was up", name)
    end
    spare = spare - (time_is_up and 1 or 0)
  until time_is_up and (spare == 0 or next(run.tally.audits) or #missing == 0)
  run.clock.over = true
end

--- Runs for about `options.seconds`, and at least one round, from `options.seed`; see also world.lua.
--- Returns the tally, which also has the `levels`.
return function(options)
  local world = new_world(options, books.SCHEMA)
  local tally, loop = new_tally(), cqueues.new()
  local run = {
    world = world,
    tally = tally,
    clock = { rests_at = math.huge },
    finished = {},
    writers = {},
    struck = {},
  }
  local logs = { health.follow_log(world.reloaded, tally), health.follow_log(world.steady, tally) }
  local function read_logs()
    for _, read in ipairs(logs) do
      read()
    end
  end

  clients.start(loop, world, options.seed, run.clock, function(job)
    table.insert(run.finished, job)
    if job.work == "visit" and job.report.ok then
      table.insert(
        run.struck,
        { name = "members joining", from = job.began, to = job.ended, scope = faults.NOBODY }
      )
    end
  end)
  loop:wrap(play_rounds, run, options.seconds, new_dice(options.seed, 0))
  loop:wrap(function()
    tally.levels = levels.follow(world.steady, options.seconds)
  end)
  loop:wrap(function()
    while not run.clock.over do
      cqueues.sleep(0.5)
      read_logs()
    end
  end)
  assert(loop:loop())

  health.finish(world, tally)
  read_logs()
  audit(run)
  audit(run)
  books.close(world.database, tally)
  levels.audit(tally.levels, tally)
  for _, required in ipairs { verdicts.REQUIRED, books.REQUIRED } do
    local missing = tally:missing(required)
    if #missing > 0 then
      tally:problem("never happened", nil, table.concat(missing, "; "))
    end
  end
  return tally
end
