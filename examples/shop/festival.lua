-- The pool follows the traffic all year. On match night it is large, and warm, before the crowd arrives.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "UTC",
  default = policy.utilization { min = 4, max = 16, high = 0.6, shrink_after = "1h" },
  {
    name = "match night",
    from = "07-07 19:00",
    to = "07-07 22:15",
    warm_up = "30m",
    cool_down = "30m",
    use = policy.utilization { min = 28, max = 40, high = 0.6, shrink_after = "1h" },
  },
}
