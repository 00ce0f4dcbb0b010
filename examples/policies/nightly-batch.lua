-- On weeknights a batch submits its jobs all at once, while a few shoppers are still about. Left alone it runs
-- more at a time than the server has cores, and most of its jobs give up after the pool's acquire_timeout.
local policy = require "cistern.policy"

return policy.calendar {
  timezone = "Europe/Berlin",
  {
    name = "nightly batch",
    from = "23:30",
    to = "04:00",
    days = "Mon-Fri",
    -- It gets most of a server with 8 cores, and only its own jobs wait that long.
    clients = { batch = { max = 7, acquire_timeout = "30m" } },
  },
}
