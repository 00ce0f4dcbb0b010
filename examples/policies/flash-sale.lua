-- A flash sale of one item, each Friday at noon: far more orders come than its row can take.
-- The application names the row, as in pool:with { client = "checkout", key = "sku " .. id }, so its buyers
-- wait in the pool and other orders pass them. This keeps their queue short: the row sells as fast, and each
-- buyer has an answer in half a second.
local policy = require "cistern.policy"

local calendar = policy.calendar {
  timezone = "Europe/London",
  {
    name = "flash sale",
    from = "Fri 12:00",
    to = "Fri 12:10",
    clients = { checkout = { acquire_timeout = "500ms" } },
  },
}

-- The dial. Each process sends max_per_key orders to the row at once, so a fleet that keeps the row
-- busy does as well with fewer sessions waiting on its lock: policy_params = { per_key = 1 }.
return function(s)
  local decision = calendar(s) or { reason = "no sale" }
  local dial = tonumber(s.params.per_key) or 0 -- one bad value would have the whole decision refused
  decision.max_per_key = dial >= 1 and dial <= s.limit and math.floor(dial) or s.configured.max_per_key
  return decision
end
