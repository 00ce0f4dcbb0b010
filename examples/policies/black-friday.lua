-- Black Friday follows the fourth Thursday of November, so it is the first Friday on or after the 23rd.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "America/New_York",
  warm_up = "15m",
  cool_down = "1h",
  default = policy.adaptive { min = 2, max = 16 },

  {
    name = "black friday",
    from = "11-23 00:00",
    to = "11-23 24:00",
    weekday = "Fri",
    use = policy.adaptive { min = 16, max = 64 },
  },
  {
    name = "cyber monday",
    from = "11-26 06:00",
    to = "11-26 24:00",
    weekday = "Mon",
    use = policy.adaptive { min = 12, max = 64 },
  },
}
