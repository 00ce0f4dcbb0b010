-- What has come of an operator's actions, in this server's workers or among a budget's members.
local fleet = require "cistern.fleet"
local loops = require "cistern.loops"
local order_log = require "cistern.monitor.order_log"
local store = require "cistern.monitor.store"
local totals = require "cistern.monitor.totals"

local progress = {}

-- Members renew their claims, and take their orders, every 1 to 2.5 s.
local ANSWER_TIMEOUT, ASK_EVERY = 3, 0.2
local FOLLOW_EVERY, FOLLOW_TIMES = 1, 30

local ngx = rawget(_G, "ngx")

local function key_of(order)
  return ("progress:%d"):format(order.number)
end

local function is_complete(counts)
  return counts ~= nil and counts.applied == counts.members
end

local function count_members(pool, order)
  local counts = fleet.progress(pool, order.fleet_order)
  -- With no member, the claims have lapsed, as after an outage.
  if counts and counts.members > 0 then
    store.set(key_of(order), counts)
    return counts
  end
end

local function follow(premature, pool, order, times)
  if
    not premature
    and not is_complete(count_members(pool, order))
    and times > 1
    and not ngx.worker.exiting()
  then
    ngx.timer.at(FOLLOW_EVERY, follow, pool, order, times - 1)
  end
end

---Gives a budget's members a moment to take an order. In nginx, the slower ones are counted as they come.
---@param pool cistern.Pool
---@param order cistern.Order
function progress.await(pool, order)
  local counts
  store.await(ANSWER_TIMEOUT, function()
    counts = count_members(pool, order)
    return not counts or is_complete(counts)
  end, ASK_EVERY)
  if loops.in_nginx and not is_complete(counts) and not ngx.worker.exiting() then
    ngx.timer.at(FOLLOW_EVERY, follow, pool, order, FOLLOW_TIMES)
  end
end

-- In nginx the answer is for the next look, so that a slow database cannot hold up the console.
local function follow_up(order)
  local pool = order_log.own_pool(order.pool)
  if pool and store.claim(("counting:%d"):format(order.number), FOLLOW_EVERY) then
    if loops.in_nginx and not ngx.worker.exiting() then
      ngx.timer.at(0, follow, pool, order, 1)
    elseif not loops.in_nginx and not pool:stats().down then
      count_members(pool, order)
    end
  end
end

local function add_workers(report, order, snapshots)
  local sum = { processes = 0, failed = 0 }
  for _, snapshot in ipairs(snapshots) do
    totals.add(sum, order_log.part_of(order, snapshot))
  end
  report.members, report.applied = sum.processes, sum.processes - sum.failed
  report.killed, report.spared, report.error = sum.killed, sum.spared, sum.error
  if order.holder and is_complete(report) then
    totals.add(report, { killed = 0, spared = 0 })
    -- What nobody found has ended only if every worker that could have it has looked.
    local all_looked = not loops.in_nginx or store.is_shared() or order.worker
    report[all_looked and "ended" or "unseen"] = order_log.count_holders(order)
      - report.killed
      - report.spared
  end
end

local FATES = {
  { "ended", "%d had already ended" },
  { "spared", "%d spared" },
  { "unseen", "%d not found in this worker" },
}

local function describe(report)
  local fates = { report.killed and ("%d killed"):format(report.killed) }
  for _, fate in ipairs(FATES) do
    fates[#fates + 1] = (report[fate[1]] or 0) > 0 and fate[2]:format(report[fate[1]]) or nil
  end
  local who = report.scope == "fleet" and "members of the fleet" or "workers, this server only"
  local reach = report.members and ("%d of %d %s"):format(report.applied, report.members, who)
    or "sent to the fleet, whose members could not be counted"
  return (fates[1] and table.concat(fates, ", ") .. "; " or "")
    .. reach
    .. (report.error and ": " .. report.error or "")
end

---An order and what has come of it: `applied` of `members` have carried it out.
---@param order cistern.Order
---@param snapshots cistern.Snapshot[]
---@return table
function progress.report(order, snapshots)
  local report = totals.add({}, order)
  report.at, report.asked_at, report.announcer, report.fleet_order, report.holder = nil, nil, nil, nil, nil
  if order.scope == "fleet" then
    totals.add(report, store.read(key_of(order)))
  else
    add_workers(report, order, snapshots)
  end
  local hit_nothing = order.action == "kill" and (report.killed or 0) == 0 or report.members == 0
  report.state = report.error and "failed"
    or not (report.members and is_complete(report)) and "incomplete"
    or hit_nothing and "no_effect"
    or "done"
  report.result = describe(report)
  return report
end

---The reports of a pool's orders, the latest first. A fleet's latest of each kind also binds members that join later.
---@param name string
---@param snapshots cistern.Snapshot[]
---@return table[]
function progress.list(name, snapshots)
  local orders, list, followed, may_follow = order_log.list(), {}, {}, true
  for _, order in ipairs(totals.top(orders, #orders, "number")) do
    if order.pool == name then
      local kind = order.scope == "fleet" and order_log.KINDS[order.action]
      if kind and not followed[kind] then
        followed[kind] = true
        follow_up(order)
      elseif kind and may_follow and not is_complete(store.read(key_of(order))) then
        -- One at a time, as each costs a statement.
        may_follow = false
        follow_up(order)
      end
      list[#list + 1] = progress.report(order, snapshots)
    end
  end
  return list
end

return progress
