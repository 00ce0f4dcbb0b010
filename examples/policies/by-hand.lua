-- A whole policy with no library, for the night that nobody planned: a query stops using its index, and its scans
-- take the server's cores from everything else. A kind that turns slow, and slows others, is capped until it recovers.
local usual, capped = {}, {} -- by kind: its hold time over the last minute without a cap, and its rule

-- A rule replaces the one that its callers had. So this copies the kind's own, and leaves alone callers who may be
-- under "*" or a range, or who would be refused at the cap.
local function cap(name, configured)
  local rule = {}
  for key, value in pairs(configured[name] or {}) do
    rule[key] = value
  end
  for other in pairs(configured[name] and {} or configured) do
    if other == "*" or other:find "/" then
      return nil
    end
  end
  rule.max = math.min(rule.max or math.huge, math.max(rule.reserve or 0, 4))
  return (rule.on_violation or "wait") == "wait" and rule or nil
end

return function(s)
  local holds, slow, others_suffer = {}, {}, false
  for name, kind in pairs(s.kinds) do
    local was, calls = usual[name] or kind.hold_mean, kind.throughput * s.interval
    if calls == 0 then -- nothing ended, so there is no news
      slow[name], holds[name] = capped[name], usual[name]
    else
      local limit = math.max(10 * was, 0.25) / (capped[name] and 3 or 1) -- one lucky call does not lift a cap
      slow[name] = kind.hold_mean > limit or nil
      holds[name] = capped[name] and was or was + (kind.hold_mean - was) * math.min(s.interval / 60, 1)
      others_suffer = others_suffer or not slow[name] and calls >= 40 and kind.hold_mean > 1.5 * was
    end
  end
  local rules = {}
  for name in pairs(slow) do
    rules[name] = (capped[name] or others_suffer) and cap(name, s.configured.clients or {}) or nil
  end
  usual, capped = holds, rules
  return { clients = rules, reason = next(rules) and "slow work is capped" or "all is well" }
end
