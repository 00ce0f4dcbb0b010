-- Double 11 (Singles' Day): traffic jumps within one second at midnight, and orders crowd onto a few items.
-- The pool keeps browsing alive by itself. This adds what it cannot know: when the doors open, how long a shopper
-- will wait, and which work matters least.
local policy = require "cistern.policy"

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
    clients = {
      -- Two for each item that may be hot: more would only wait for the same rows, and fewer would leave some
      -- idle. A priority here would starve browsing.
      checkout = { max = 32 },
      -- Reports take turns, and leave the server's cores to shoppers.
      reports = { max = 1, acquire_timeout = "2m" },
    },
  }
end

return policy.calendar {
  timezone = "Asia/Shanghai",
  default = policy.adaptive { min = 2, max = 16 },
  sale("double 11 midnight", "11-10 23:50", "11-11 02:00"),
  sale("pre-sale", "10-31 19:50", "10-31 23:00"),
}
