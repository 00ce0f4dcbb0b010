-- A whole policy with no library, for the night that nobody planned: a query stops using its index, and its scans
-- take the server's cores from everything else. A kind that turns slow is capped until it recovers.
local usual, capped = {}, {} -- by kind: its hold time while it was well, and its rule

return function(s)
  local holds, rules = {}, {}
  for name, kind in pairs(s.kinds) do
    local was = usual[name] or kind.hold_mean
    local slow = math.max(10 * was, 0.25)
    if kind.throughput == 0 then -- nothing ended, so there is no news
      rules[name], holds[name] = capped[name], usual[name]
    elseif kind.hold_mean > (capped[name] and slow / 3 or slow) then -- one lucky call does not lift a cap
      rules[name], holds[name] = { max = 4 }, was
    else
      holds[name] = 0.9 * was + 0.1 * kind.hold_mean
    end
  end
  usual, capped = holds, rules
  return { clients = rules, reason = next(rules) and "slow work is capped" or "all is well" }
end
