-- Double 11 (Singles' Day): pre-sales open in the evening, and the day itself at midnight.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "Asia/Shanghai",
  default = policy.adaptive { min = 2, max = 16 },

  -- Where windows of the same kind overlap, the one listed first wins.
  {
    name = "double 11 midnight",
    from = "11-10 23:50",
    to = "11-11 02:00",
    warm_up = "10m",
    cool_down = "30m",
    use = policy.adaptive { min = 16, max = 64 },
    -- A shopper gives up quickly, so refuse early instead of queueing; reports can wait for the morning.
    acquire_timeout = "1s",
    clients = { checkout = { priority = 10, reserve = 4 }, reports = { deny = true } },
  },
  {
    name = "double 11",
    from = "11-11 00:00",
    to = "11-12 00:30",
    use = policy.adaptive { min = 8, max = 48 },
  },
  {
    name = "pre-sale",
    from = "10-31 19:50",
    to = "10-31 23:00",
    warm_up = "10m",
    use = policy.adaptive { min = 8, max = 48 },
  },
}
