-- 618: a campaign of eighteen days in June, with its peak on the last night.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "Asia/Shanghai",
  warm_up = "10m",
  cool_down = "20m",
  default = policy.adaptive { min = 2, max = 16 },

  {
    name = "618 peak",
    from = "06-17 20:00",
    to = "06-18 02:00",
    use = policy.adaptive { min = 16, max = 64 },
  },
  { name = "618", from = "05-31 20:00", to = "06-18 24:00", use = policy.adaptive { min = 4, max = 32 } },
}
