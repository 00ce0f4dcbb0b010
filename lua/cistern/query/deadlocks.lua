-- Waiting for a statement or a connection, with an eye on the caller's other leases. If the wait can end only
-- once the caller has gone on with one of those, it never will, and neither the pool nor the server can tell.
local core = require "cistern.core"

local may_hold_more, set_alarm, done = core.may_hold_more, core.set_alarm, core.done

local LOOK_INTERVAL = 0.25
-- A policy or a budget gets this long to make room.
local GROWTH_PATIENCE = 3
-- A migration that waits for the caller, and that the caller is queued behind, may give up by itself.
local MIGRATION_PATIENCE = 5
local CANCEL_PATIENCE = 5
local LONGEST_PAUSE, POOL_PAUSE, ASKING_STEP = 2, 0.05, 0.02

local ASKING_VIEW =
  core.view { acquire_timeout = 1, query_timeout = 1, internal = true, no_cache = true, past_max = true }
local PLANS = { [23] = core.kinds.integer }

-- From backend $1, who waits for whom: for a lock, or as one of the pairs in $2. It gives a stuck lease of $1's.
local FOLLOW_LOCKS = [[
with recursive stuck(holder, awaited) as (
  select pids[i], pids[i + 1] from (select $2::int[] as pids) as pairs, pg_catalog.generate_subscripts(pids, 1) as i
  where i % 2 = 1
), migrations as materialized (
  select pid from pg_catalog.pg_locks
  where $3 and not granted and locktype = 'relation' and pid not in (select awaited from stuck)
), chain(pid) as (
  select $1::int
  union
  select next from chain, pg_catalog.unnest(
    pg_catalog.pg_blocking_pids(pid) || pg_catalog.pg_safe_snapshot_blocking_pids(pid)
    || array(select awaited from stuck where holder = pid)) as next
  where pid not in (select pid from migrations)
)
select pid from chain join stuck on holder = pid where awaited = $1 limit 1]]

local function may_grow(pool)
  local stats = core.stats(pool.handle)
  return stats.max < stats.limit and (stats.fleet or (core.policy_status(pool.handle) or {}).path)
end

local function find_blocker(loop, call, pool, waited, pid, pairs_of_pids)
  local pids = "{" .. table.concat(pairs_of_pids, ",") .. "}"
  local verb = core.verbs.query + core.verbs.checked
  local asking =
    core.send(pool.handle, ASKING_VIEW, nil, verb, FOLLOW_LOCKS, pid, pids, waited < MIGRATION_PATIENCE)
  if not asking then
    return nil
  end
  while not done(call) and set_alarm(asking, ASKING_STEP) do
    loop.wait(asking)
  end
  if not done(asking) then
    core.finish(asking)
    return nil
  end
  local rows = core.take_rows(asking, PLANS, true, core.shapes.one)
  return rows and rows[1] and rows[1][1]
end

-- Otherwise the caller's commit would hand the lock to the statement that it was told had failed.
local function await_cancel(loop, call, pool, id)
  loop.wait(call)
  local undone = core.call_undone(pool.handle, CANCEL_PATIENCE, id)
  if undone then
    loop.wait(undone)
    core.finish(undone)
  end
end

local function wait_and_look(loop, call, pool)
  local started, ask_at = core.now(), 0
  while set_alarm(call, LOOK_INTERVAL) do
    loop.wait(call)
    set_alarm(call)
    local now = core.now()
    local waited = now - started
    if not done(call) and core.find_stuck(call, loop.blocks, waited, loop.beside) then
      local pid, pairs_of_pids = core.list_backends(call)
      if core.is_deadlocked(call) and (waited >= GROWTH_PATIENCE or not may_grow(pool)) then
        core.break_deadlock(call)
      elseif pid and pairs_of_pids[1] and now >= ask_at and now >= (pool.ask_at or 0) then
        ask_at, pool.ask_at = now + math.min(waited, LONGEST_PAUSE), now + POOL_PAUSE
        local blocker = find_blocker(loop, call, pool, waited, pid, pairs_of_pids)
        local id = blocker and core.break_deadlock(call, blocker)
        if id then
          await_cancel(loop, call, pool, id)
        end
      end
    end
  end
end

local deadlocks = {}

---Returns once the call is done.
---@param loop cistern.Loop
---@param call userdata a statement or an acquire
---@param pool cistern.Pool
function deadlocks.wait(loop, call, pool)
  if may_hold_more(call) then
    wait_and_look(loop, call, pool)
  end
  loop.wait(call)
end

return deadlocks
