-- 618: a campaign of eighteen days in June, too long to forbid all changes to the database. Sooner or later a
-- migration or a price import locks a table. A brief lock is best waited out. Behind a long one, shoppers who
-- need that table should hear so at once, and an operator should see whose lock it is. The price is that
-- those who come in its last seconds are refused, though they could have waited.
local policy = require "cistern.policy"

local LONG = 5 -- seconds

local calendar = policy.calendar {
  timezone = "Asia/Shanghai",
  -- Work that takes longer, such as a report, sets a query_timeout in its view.
  { name = "618", from = "05-31 20:00", to = "06-18 24:00", query_timeout = LONG },
}

-- query_timeout keeps each wait short, so the time is counted from when this backend was first seen.
local pid, since
local function long_blocker(s)
  local blocker = s.locks and s.locks.blockers[1]
  if not blocker or blocker.ours or blocker.blocked_ours == 0 then
    pid = nil
    return nil
  elseif (blocker.pid or 0) ~= pid then -- a prepared transaction has no backend
    pid, since = blocker.pid or 0, s.time - blocker.blocking_for
  end
  return s.time - since >= LONG and blocker
end

-- A kind is stuck if it is quick when there is no lock, and has now been busy for a while with no quick call.
local known = {}
local function stuck_kinds(s)
  local kinds, rules = {}, {}
  for name, kind in pairs(s.kinds) do
    local k = known[name] or { slow_for = 0 }
    if kind.throughput > 0 and not pid then
      k.usual = 0.8 * (k.usual or kind.hold_mean) + 0.2 * kind.hold_mean
    end
    local is_slow = kind.concurrency > 0 and (kind.throughput == 0 or kind.hold_mean > LONG / 2)
    kinds[name], k.slow_for = k, is_slow and k.slow_for + s.interval or 0
    local rule = k.slow_for > LONG / 2 and (k.usual or LONG) < LONG / 10 and policy.capped_rule(s, name, 2)
    if rule then -- it keeps what s.configured.clients says, such as a reserve
      rule.acquire_timeout = math.min(rule.acquire_timeout or s.configured.acquire_timeout, 0.25)
      rules[name] = rule
    end
  end
  known = kinds
  return rules
end

return function(s)
  local decision, blocker = calendar(s) or { reason = "no campaign" }, long_blocker(s)
  local stuck = stuck_kinds(s)
  decision.clients = {}
  if blocker and decision.reason == "618" then
    decision.clients = stuck
    local who = blocker.pid and "backend " .. blocker.pid or "a prepared transaction"
    decision.reason = ("%s has locked %s"):format(who, blocker.relation or "a row")
  end
  return decision
end
