-- The demo's side inside nginx: it starts the shop with the pool under test, and reports on that pool.
local cjson = require "cjson"
local shop = require "shop"

local probe = {}

local pool
local decisions, wait_p99 = {}, 0

---@param options string the pool's options, as JSON
function probe.init(options)
  pool = shop.init(cjson.decode(options))
  pool:on("resize", function(event)
    decisions[#decisions + 1] = { min = event.min, max = event.max, reason = event.reason }
  end)
  pool:on("sample", function(sample)
    wait_p99 = math.max(wait_p99, sample.wait_p99)
  end)
end

---Waits for the pool's first connections, then starts the policy's clock at midnight.
function probe.start_day()
  local ready, message = pool:wait_ready(20)
  if not ready then
    ngx.status = 503
    return ngx.print(message)
  end
  ngx.update_time()
  assert(pool:configure { policy_params = { started = ngx.now() } })
end

---The pool's figures, and what happened since the last look.
function probe.look()
  local stats = pool:stats()
  ngx.print(cjson.encode {
    open = stats.idle + stats.busy,
    max = stats.max,
    opened = stats.opened,
    open_seconds = stats.open_seconds,
    policy_errors = stats.policy_errors,
    wait_p99 = wait_p99,
    decisions = decisions,
  })
  decisions, wait_p99 = {}, 0
end

return probe
