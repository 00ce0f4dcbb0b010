-- On weeknights the batch may take most of a larger pool. At other times the pool's own client rules hold.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "Europe/Berlin",
  default = policy.littles_law { min = 2, max = 16 },

  {
    name = "nightly batch",
    from = "23:30",
    to = "04:00",
    days = "Mon-Fri",
    warm_up = "2m",
    min = 8,
    max = 24,
    acquire_timeout = "30s",
    clients = { batch = { max = 20, priority = -10 } },
  },
}
