-- Double 11 (Singles' Day): traffic jumps within one second at midnight, and orders crowd onto a few items.
-- The pool keeps browsing alive by itself. This adds what it cannot know: when the doors open, how long a shopper
-- will wait, and which work matters least.
local policy = require "cistern.policy"

local capped_until = -math.huge

-- capped_rule keeps what the configured rules say, such as a reserve. It gives nil where a rule would loosen them.
local function shoppers_first(s)
  -- Reports take turns, and leave the server's cores to shoppers.
  local reports = policy.capped_rule(s, "reports", 1)
  if reports then
    reports.acquire_timeout = reports.acquire_timeout or "2m"
  end
  -- Orders that pass no key pile up on the hot rows. If those are few, more sessions only slow them. If they are
  -- many, a cap would leave some idle. A priority for checkout would starve browsing.
  if s.locks and s.locks.waiting >= 16 then
    capped_until = #s.locks.blockers <= 4 and s.time + 5 or -math.huge -- it outlasts a lull
  end
  local checkout = s.time < capped_until and policy.capped_rule(s, "checkout", 32) or nil
  return { clients = { reports = reports, checkout = checkout } }
end

local function sale(name, from, to)
  return {
    name = name,
    from = from,
    to = to,
    -- Connections are open before the crowd comes. Sizes are for each process.
    warm_up = "10m",
    min = 32,
    max = 48,
    -- A shopper who cannot be served hears so in a second, and one who can waits behind no more than that.
    acquire_timeout = "1s",
    use = shoppers_first,
  }
end

return policy.calendar {
  timezone = "Asia/Shanghai",
  default = policy.adaptive { min = 2, max = 16 },
  sale("double 11 midnight", "11-10 23:50", "11-11 02:00"),
  sale("pre-sale", "10-31 19:50", "10-31 23:00"),
}
