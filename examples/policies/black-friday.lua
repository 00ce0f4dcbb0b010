-- Black Friday: a whole day at the limit of the server's cores. No row is hot, and more connections would only
-- slow everyone. The pool shares connections evenly, since it cannot know which work a shop can do without.
local policy = require "cistern.policy"

-- capped_rule keeps what the configured rules say, such as a reserve. It gives nil where a rule would loosen them.
local function cap(s, name, max, acquire_timeout)
  local rule = policy.capped_rule(s, name, max)
  if rule then
    rule.acquire_timeout = rule.acquire_timeout or acquire_timeout
  end
  return rule
end

local function shoppers_first(s)
  local recommendations = cap(s, "recommendations", 2, "50ms") -- a page leaves them out rather than wait
  return { clients = { recommendations = recommendations, reports = cap(s, "reports", 1, "2m") } }
end

-- These stand in for the configured rules whole: a client that is denied has no use for a reserve.
local ESSENTIALS_ONLY = { recommendations = { deny = true }, reports = { deny = true } }

local calendar = policy.calendar {
  timezone = "America/New_York",
  default = { clients = {} },
  -- The day after the fourth Thursday of November is the first Friday on or after the 23rd.
  { name = "black friday", from = "11-23 00:00", to = "11-23 24:00", weekday = "Fri", use = shoppers_first },
  { name = "cyber monday", from = "11-26 06:00", to = "11-26 24:00", weekday = "Mon", use = shoppers_first },
}

-- The dial, for a day that outgrows the plan: policy_params = { essentials_only = true }.
return function(s)
  local decision = calendar(s)
  if s.params.essentials_only == true then
    decision.clients, decision.reason = ESSENTIALS_ONLY, "essentials only"
  end
  return decision
end
