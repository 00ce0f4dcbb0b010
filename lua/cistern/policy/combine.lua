-- Policies that are made of other policies.
local caps = require "cistern.policy.caps"
local options = require "cistern.policy.options"
local schema = require "cistern.base.schema"
local sizing = require "cistern.policy.sizing"
local tables = require "cistern.base.tables"

local combine = {}

local function checked_policy(what, policy, name)
  local _, problem = options.policy(name or "the first argument", policy)
  return problem and options.refuse(what, "%s", problem) or policy
end

-- Takes either a list or the policies themselves.
local function members(what, ...)
  local given = type((...)) == "table" and ... or { ... }
  for key in pairs(given) do
    if type(key) ~= "number" then
      options.refuse(what, "it takes a list of policies, and no key such as %s", schema.show(key))
    end
  end
  local list = options.items(what, given)
  for i = 1, math.max(#list, 1) do
    checked_policy(what, list[i], "item " .. i)
  end
  return list
end

---The decision of the first policy that makes one. Later ones are not run, so their caps and `idle_timeout`, which
---they can no longer take back, end.
---@param ... cistern.Policy|cistern.Policy[]
---@return cistern.Policy
function combine.first(...)
  local policies = members("policy.first", ...)
  local clients, idle_set_by, applied_idle_set_by = caps.tracker(), 0, 0
  return function(s)
    idle_set_by = s.failed and applied_idle_set_by or idle_set_by
    applied_idle_set_by = idle_set_by
    for position, policy in ipairs(policies) do
      local proposal = policy(s)
      if proposal then
        local decision, wanted = tables.copy(proposal), {}
        decision.clients = clients(caps.remove(proposal.clients, wanted), wanted, s)
        if proposal.idle_timeout ~= nil then
          idle_set_by = position
        elseif idle_set_by > position then
          decision.idle_timeout, idle_set_by = s.configured.idle_timeout, 0
        end
        return decision
      end
    end
  end
end

---The largest `min` and `max` among the policies that decide, with the reason of the largest `max`, or of
---the policy that moves `min` or a cap while `max` stays. Any other setting comes from the first policy that gives it,
---and caps from them all.
---@param ... cistern.Policy|cistern.Policy[]
---@return cistern.Policy
function combine.largest(...)
  local policies = members("policy.largest", ...)
  local clients, last, reasons = caps.tracker(), {}, {}
  return function(s)
    local wanted, merged, rules, for_min, for_caps = {}, nil, nil, nil, nil
    for position, policy in ipairs(policies) do
      local decision = policy(s)
      if decision then
        for_caps = for_caps or decision.clients and decision.reason ~= reasons[position] and decision.reason
        for_min = (decision.min or -1) > (merged and merged.min or -1) and decision.reason or for_min
        reasons[position] = decision.reason
        local own_rules = caps.remove(decision.clients, wanted)
        merged, rules = merged or {}, rules or own_rules
        if (decision.max or decision.min or 0) > (merged.max or merged.min or 0) then
          merged.reason = decision.reason
        end
        for key, value in pairs(decision) do
          if merged[key] == nil or (key == "min" or key == "max") and value > merged[key] then
            merged[key] = value
          end
        end
      end
    end
    if merged then
      merged.max = merged.max and math.max(merged.max, merged.min or 0)
      merged.clients = clients(rules, wanted, s)
      if merged.max == last.max then
        merged.reason = merged.min ~= last.min and for_min or for_caps or merged.reason
      end
      last = { min = merged.min, max = merged.max }
    end
    return merged
  end
end

---Keeps both sizes within `min` and `max`, whether or not the policy decides.
---@param policy cistern.Policy
---@param given { min?: integer, max?: integer }
---@return cistern.Policy
function combine.bounds(policy, given)
  checked_policy("policy.bounds", policy)
  local bounds = options.check("policy.bounds", given, { min = options.count, max = options.size })
  local function bounded(s)
    local proposal = policy(s)
    local decision = tables.copy(proposal or { reason = "bounds" }) ---@type table<string, any>
    for _, key in ipairs { "min", "max" } do
      local size = sizing.clamp(decision[key] or s[key], bounds.min, bounds.max)
      if proposal and proposal.reason and size ~= (decision[key] or s[key]) then
        decision.reason = proposal.reason .. "; kept within bounds"
      end
      if decision[key] or size ~= s[key] then
        decision[key] = size
      end
    end
    return (proposal or decision.min or decision.max) and decision or nil
  end
  local inner = sizing.bounds[policy] or {}
  if inner.min or bounds.min then
    sizing.bounds[bounded] = {
      min = sizing.clamp(inner.min or 0, bounds.min, bounds.max),
      max = inner.max and sizing.clamp(inner.max, bounds.min, bounds.max) or bounds.max,
    }
  end
  return bounded
end

-- `allow(s, current, wanted)` gives the size to take now. A size that is held back stays wanted, so a policy
-- that asks only once still gets there.
local function paced(policy, allow)
  local wanted = {}
  local function pace(s)
    local proposal = policy(s)
    if not proposal and not (wanted.min or wanted.max) then
      return nil
    end
    local decision = tables.copy(proposal or wanted)
    wanted.reason = decision.reason
    for _, key in ipairs { "min", "max" } do
      local size = decision[key] or wanted[key]
      decision[key] = size and allow(s, s[key], math.ceil(size))
      wanted[key] = size and decision[key] ~= math.ceil(size) and size or nil
    end
    if decision.min and decision.max then
      decision.min = math.min(decision.min, decision.max)
    end
    return decision
  end
  sizing.bounds[pace] = sizing.bounds[policy]
  return pace
end

local function each_way(what, given, kind, unlimited)
  local limits = type(given) == "table" and given or { grow = given or false, shrink = given or false }
  return options.check(what, limits, { grow = kind, shrink = kind }, { grow = unlimited, shrink = unlimited })
end

---After a change of size, allows no other until this long has passed.
---@param policy cistern.Policy
---@param given number|string|{ grow?: number|string, shrink?: number|string }
---@return cistern.Policy
function combine.cooldown(policy, given)
  local pause = each_way("policy.cooldown", given, options.duration, 0)
  local changed = -math.huge
  return paced(checked_policy("policy.cooldown", policy), function(s, current, wanted)
    -- `min` and `max` move together, in one run. A clock that was set back must not freeze the pool.
    local since = s.time - changed
    if wanted == current or since > 0 and since < (wanted > current and pause.grow or pause.shrink) then
      return current
    end
    changed = s.time
    return wanted
  end)
end

---Moves each size by at most this many connections in one run.
---@param policy cistern.Policy
---@param given integer|{ grow?: integer, shrink?: integer }
---@return cistern.Policy
function combine.step_limit(policy, given)
  local step = each_way("policy.step_limit", given, options.size, math.huge)
  return paced(checked_policy("policy.step_limit", policy), function(_, current, wanted)
    return sizing.clamp(wanted, current - step.shrink, current + step.grow)
  end)
end

return combine
