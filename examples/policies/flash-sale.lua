-- A flash sale of one item, each Friday at noon. Every order updates the same row, so more connections only
-- lengthen the queue for its lock. Keep the pool small and warm, and turn the crowd away quickly.
local policy = require "cistern.policy"

local calendar = policy.calendar {
  timezone = "Europe/London",
  default = policy.adaptive { min = 2, max = 32 },

  {
    name = "flash sale",
    from = "Fri 12:00",
    to = "Fri 12:10",
    warm_up = "1m",
    use = policy.adaptive { min = 4, max = 8 },
    max_waiting = 500,
    acquire_timeout = "500ms",
  },
}

-- pool:configure { policy_params = { max = 6 } } takes over by hand, and {} hands back.
return function(s)
  local decision = calendar(s)
  if s.params.max then
    decision.min, decision.max, decision.reason =
      math.min(decision.min, s.params.max), s.params.max, "set by hand"
  end
  return decision
end
