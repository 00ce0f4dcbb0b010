-- What goes wrong, and the record of it. A round is a storm of every kind of fault, and then a calm stretch with
-- only those that may cost nobody their work, or only the client that they name.

local clients = require "spec.chaos.clients"
local cqueues = require "cqueues"
local files = require "spec.support.files"
local new_dice = require "spec.chaos.dice"
local process = require "spec.support.process"

local faults = {}

faults.CALM = 24 -- seconds: time to recover, and for a slow transaction from start to end

local POLICIES = {
  "return require('cistern.policy').utilization { min = 2, max = 12 }",
  "return require('cistern.policy').adaptive { min = 1, max = 12 }",
  "return function(s) return { min = 1, max = 1 + math.floor(s.time) % 9 } end",
  "return function() while true do end end",
  "this is not Lua",
}
local TERMINATE = [[select pg_terminate_backend(pid) from (select pid from pg_stat_activity
  where application_name = '%s' order by state_change desc limit %d) latest]]

-- A strike returns whom it may have hurt: EVERYONE, NOBODY, or { pool, clients }. If it missed, nothing.
local EVERYONE, NOBODY = {}, { clients = {} }
local STORM, GENTLE = {}, {}
faults.NOBODY = NOBODY

--- The names of the kinds.
faults.NAMES = {}

-- A storm has the gentle kinds too.
local function fault(list, name, strike)
  STORM[#STORM + 1] = { name = name, strike = strike }
  GENTLE[#GENTLE + 1] = list == GENTLE and STORM[#STORM] or nil
  faults.NAMES[#faults.NAMES + 1] = name
end

local function kill_in(pool)
  return function(world, dice)
    local report = clients.ask(dice:pick(world.servers), "/kill", { pool = pool })
    return report.ok and { pool = pool, clients = report.clients }
  end
end

-- Slows the network first, so that the strike finds most clients in the middle of a job.
local function amid_work(strike)
  return function(world, dice)
    world.proxy:set { round_trip = 0.03 }
    cqueues.sleep(0.3)
    local scope = strike(world, dice)
    world.proxy:set { round_trip = world.round_trip }
    return scope
  end
end

local function terminate_in(pool)
  return amid_work(function(world, dice)
    return #world.database:sql(TERMINATE:format(pool, dice:whole(3, 12))) > 0 and { pool = pool }
  end)
end

fault(STORM, "backends terminated", terminate_in "bank")
fault(STORM, "shared backends terminated", terminate_in "narrow")
fault(STORM, "members' backends terminated", terminate_in "fleet")

local function restart(world, dice)
  local old, down_for = world.database.child, dice:roll(0.05, 0.5)
  old:signal(dice:pick { "QUIT", "INT" })
  repeat
    cqueues.sleep(down_for)
  until not old:running()
  os.remove(old.errors_path)
  world.database:start()
  return EVERYONE
end

local function cut(world)
  world.proxy:cut()
  return EVERYONE
end

fault(STORM, "restarts", amid_work(restart))
fault(STORM, "cuts", amid_work(cut))

fault(STORM, "freezes", function(world, dice)
  world.proxy:freeze(dice:pick { "existing", "all" })
  cqueues.sleep(dice:roll(0.2, 3.5))
  world.proxy:thaw()
  return EVERYONE
end)

fault(STORM, "kills under the budget", kill_in "fleet")

fault(GENTLE, "kills", kill_in "bank")

fault(GENTLE, "resizes", function(world, dice)
  return clients.ask(dice:pick(world.servers), "/resize", { max = dice:whole(1, 12) }).ok and NOBODY
end)

fault(GENTLE, "policy swaps", function(world, dice)
  files.write(world.policy, dice:pick(POLICIES))
  return NOBODY
end)

fault(GENTLE, "reloads", function(world)
  local old = {}
  for _, pid in ipairs(world.reloaded:workers()) do
    old[pid] = true
  end
  world.reloaded:send_reload()
  for _ = 1, 100 do
    cqueues.sleep(0.1)
    for _, pid in ipairs(world.reloaded:workers()) do
      if not old[pid] then
        return NOBODY
      end
    end
  end
end)

fault(GENTLE, "pools leaving the budget", function(world, dice)
  return clients.ask(dice:pick(world.servers), "/leave", { seconds = dice:roll(2, 14) }).ok and NOBODY
end)

-- A strike misses when there is nobody to hit, as just after a restart.
local function strike(world, dice, kind, record)
  local seed = dice:whole(0, 1e9)
  for _ = 1, 5 do
    local from = process.now()
    local scope = kind.strike(world, new_dice(seed, 0))
    if scope then
      return record { name = kind.name, from = from, to = process.now(), scope = scope }
    end
    cqueues.sleep(0.2)
  end
end

--- Strikes each kind once. `record` is given each fault that hit, with `name`, `from`, `to` and `scope`.
function faults.storm(world, dice, record)
  for _, kind in ipairs(dice:shuffled(STORM)) do
    cqueues.sleep(dice:roll(0.1, 0.8))
    strike(world, dice, kind, record)
  end
end

--- Strikes each gentle kind twice, evenly spread.
function faults.calm(world, dice, record)
  local ends, deck = process.now() + faults.CALM, dice:shuffled(GENTLE)
  for left = 2 * #deck, 1, -1 do
    cqueues.sleep(math.max(ends - process.now(), 0) / (left + 1))
    strike(world, dice, deck[left % #deck + 1], record)
  end
  cqueues.sleep(math.max(ends - process.now(), 0))
end

return faults
