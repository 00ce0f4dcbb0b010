-- Why the connections of the processes that suffer were taken: stuck, slow or idle work, one kind, or traffic.

local tables = require "cistern.base.tables"

local load = {}

local SLOWER = 2.5 -- times the usual hold
local SLOW_HOLD = 0.025
local BUSIER = 1.5 -- times the usual rate

---@class cistern.review.Load
---@field group cistern.recording.Second of the processes that suffer
---@field all cistern.recording.Second
---@field usual cistern.review.Usual
---@field symptoms cistern.review.Symptoms

local function work_of(name, kind, scene)
  local work = { name = name, kind = kind, busy = kind.busy_seconds, norm = scene.usual:of(name) }
  work.hold = kind.released > 0 and kind.hold_seconds / kind.released or nil
  work.is_stalled = scene.symptoms:is_stalled(name, kind)
  work.demand = math.max(work.busy, kind.arrivals * (work.hold or 0))
  work.rate = work.norm and work.norm.rate * scene.group.processes
  if work.norm and work.hold then
    work.ratio, work.added = work.hold / work.norm.hold, work.hold - work.norm.hold
  end
  return work
end

-- Each kind's work, with the one that holds most first, and their sums.
local function survey(scene)
  local list, sum = {}, { busy = 0, demand = 0, arrivals = 0, released = 0, rate = 0 }
  for _, name in ipairs(tables.keys(scene.group.kinds)) do
    local work = work_of(name, scene.group.kinds[name], scene)
    table.insert(list, list[1] and work.busy > list[1].busy and 1 or #list + 1, work)
    sum.busy, sum.demand, sum.rate =
      sum.busy + work.busy, sum.demand + work.demand, sum.rate + (work.rate or 0)
    sum.arrivals, sum.released = sum.arrivals + work.kind.arrivals, sum.released + work.kind.released
  end
  return list, sum
end

local function facts_of(work, sum, scene)
  local kind, whole = work.kind, scene.all.kinds[work.name]
  local elsewhere, held_elsewhere = whole.released - kind.released, whole.hold_seconds - kind.hold_seconds
  return {
    held = work.busy,
    busy = sum.busy,
    max = scene.group.max,
    demand = sum.demand,
    hold = work.hold,
    usual = work.norm and work.norm.hold,
    rate = kind.arrivals,
    usual_rate = work.rate,
    finished = kind.released,
    well_elsewhere = elsewhere >= 1 and work.norm and held_elsewhere < 2 * work.norm.hold * elsewhere and 1
      or 0,
  }
end

local function stall(list, sum, scene, victim)
  local facts = { held = 0, timeouts = 0, max = scene.group.max, kinds = {}, flowing = {}, starved = {} }
  for _, work in ipairs(list) do
    if work.is_stalled then
      facts.held, facts.kinds[work.name] = facts.held + work.busy, true
      facts.timeouts = facts.timeouts + work.kind.query_timeouts
      facts.usual = math.max(facts.usual or 0, work.norm.hold)
      facts.well_elsewhere = facts.well_elsewhere or facts_of(work, sum, scene).well_elsewhere
    elseif work.kind.released > work.kind.errors then
      facts.flowing[work.name] = true
    elseif work.kind.busy == 0 then
      facts.starved[work.name] = true
    end
  end
  -- Callers would have found a connection, or queued for one.
  facts.silent = sum.arrivals == 0 and scene.group.waiting == 0 and not next(facts.flowing) and 1 or 0
  return (facts.kinds[victim] or facts.held >= sum.busy / 2 and facts.held > 0)
    and { cause = "stall", facts = facts }
end

-- The other kinds that slowed about as much as this one did, and those that did not.
local function compare(list, holder)
  local slowed, steady, balance = {}, {}, 0
  for _, work in ipairs(list) do
    if work ~= holder and work.ratio then
      local is_alike = work.ratio >= math.max(0.6 * holder.ratio, 2) or work.added >= holder.added / 3
      local side = work.ratio >= 1.5 and is_alike and slowed or steady
      side[work.name], balance = true, balance + (side == slowed and 1 or -2)
    end
  end
  return slowed, steady, balance
end

local function slowdown(list, holder, facts)
  local kind = holder.kind
  local outside = (kind.hold_seconds - kind.service_seconds) / kind.released
  local slowed, steady, balance = compare(list, holder)
  if outside - holder.norm.outside >= holder.added / 2 then
    facts.outside = outside / holder.hold
    return { cause = "idle", subject = holder.name, facts = facts }
  elseif balance > 0 then
    slowed[holder.name] = true
    facts.kinds, facts.steady = slowed, steady
    return { cause = "slow", subject = holder.name, facts = facts }
  elseif kind.hot >= kind.arrivals / 2 and kind.hot > 0 and kind.hot_keys < holder.busy then
    facts.hot, facts.keys = kind.hot / kind.arrivals, kind.hot_keys
    return { cause = "hot_keys", subject = holder.name, facts = facts }
  end
  facts.steady, facts.keyed = steady, kind.arrivals > 0 and kind.keyed / kind.arrivals or nil
  return { cause = "slow_kind", subject = holder.name, facts = facts }
end

-- It holds most connections with few of the calls, and the others' traffic is no higher than it usually is. A kind
-- that was never seen in calm may instead take far longer than its quickest call did.
local function crowds_out(holder, sum, quickest)
  local others, usual = sum.arrivals - holder.kind.arrivals, sum.rate - (holder.rate or 0)
  local share = holder.busy / sum.busy
  local is_heavy = others > 0 and share >= 1.5 * holder.kind.arrivals / sum.arrivals
  local is_suspect = not holder.norm and (not holder.hold or holder.hold >= math.max(4 * quickest, SLOW_HOLD))
  return share >= 0.6 and (is_suspect or is_heavy and (usual == 0 or others <= BUSIER * usual + 3))
end

---@param scene cistern.review.Load
---@param victim? string the kind to explain; by default, whichever holds most
---@return cistern.review.Finding? finding nil if no connection was held
function load.explain(scene, victim)
  local list, sum = survey(scene)
  local holder = list[1]
  if sum.busy == 0 then
    return nil
  end
  for _, work in ipairs(list) do
    holder = work.name == victim and work or holder
  end
  local facts, stalled = facts_of(holder, sum, scene), stall(list, sum, scene, victim)
  local kind, quickest = holder.kind, scene.usual:quickest(holder.name)
  local is_mostly_idle = (holder.hold or 0) >= SLOW_HOLD and kind.service_seconds < kind.hold_seconds / 4
  if scene.group.leaked >= math.max(sum.busy / 3, scene.group.max / 5, 1) then
    facts.leaked = scene.group.leaked
    return { cause = "leak", facts = facts }
  elseif stalled then
    return stalled
  elseif holder.ratio and holder.ratio >= SLOWER then
    return slowdown(list, holder, facts)
  elseif is_mostly_idle and not holder.norm then
    facts.outside = 1 - kind.service_seconds / kind.hold_seconds
    return { cause = "idle", subject = holder.name, facts = facts }
  elseif holder.hold and not holder.norm and scene.usual:cost_of_company(holder.name) then
    facts.company = scene.usual:cost_of_company(holder.name)
    return { cause = "slow_kind", subject = holder.name, facts = facts }
  elseif crowds_out(holder, sum, quickest) then
    facts.calls, facts.kinds = kind.arrivals / math.max(sum.arrivals, 1), { [holder.name] = true }
    facts.quickest = holder.hold and quickest < math.huge and quickest or nil
    return { cause = "kind", subject = holder.name, facts = facts }
  end
  facts.rate, facts.usual_rate, facts.holder = sum.arrivals, sum.rate > 0 and sum.rate or nil, holder.name
  return { cause = "traffic", facts = facts }
end

return load
