-- The pool follows the traffic all year. The sale's crowd arrives faster than connections can be opened, so
-- all of them are opened before midnight.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "Asia/Shanghai",
  default = policy.adaptive { min = 4, max = 24 },
  {
    name = "midnight sale",
    from = "11-11 00:00",
    to = "11-11 02:00",
    warm_up = "10m",
    cool_down = "30m",
    min = 24,
    max = 24,
  },
}
