-- Black Friday: a whole day at the limit of the server's cores. No row is hot, and more connections would only
-- slow everyone. The pool shares connections evenly, since it cannot know which work a shop can do without.
local policy = require "cistern.policy"

local SHOPPERS_FIRST = {
  recommendations = { max = 2, acquire_timeout = "50ms" }, -- a page leaves them out rather than wait
  reports = { max = 1, acquire_timeout = "2m" },
}
local ESSENTIALS_ONLY = { recommendations = { deny = true }, reports = { deny = true } }

local calendar = policy.calendar {
  timezone = "America/New_York",
  default = { clients = {} },
  -- The day after the fourth Thursday of November is the first Friday on or after the 23rd.
  {
    name = "black friday",
    from = "11-23 00:00",
    to = "11-23 24:00",
    weekday = "Fri",
    clients = SHOPPERS_FIRST,
  },
  {
    name = "cyber monday",
    from = "11-26 06:00",
    to = "11-26 24:00",
    weekday = "Mon",
    clients = SHOPPERS_FIRST,
  },
}

-- The dial, for a day that outgrows the plan: policy_params = { essentials_only = true }.
return function(s)
  local decision = calendar(s)
  if s.params.essentials_only == true then
    decision.clients, decision.reason = ESSENTIALS_ONLY, "essentials only"
  end
  return decision
end
