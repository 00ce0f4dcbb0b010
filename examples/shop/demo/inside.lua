-- The demo's side inside nginx. It starts the shop, takes from it what a run is to do without, and reports on
-- its pool.
local cjson = require "cjson"
local orders = require "orders"
local semaphore = require "ngx.semaphore"
local shop = require "shop"

local inside = {}

local pool, gate
local decisions, policy_error = {}, nil

local function run_steps(conn, steps)
  local results = {}
  for index, step in ipairs(steps) do
    local rows, message, code, details = conn:query(unpack(step))
    if not rows then
      return nil, message, code, details
    elseif step.expect and rows.affected ~= step.expect then
      return nil, "a step affected other rows than it expected", "unexpected_rows"
    end
    results[index] = rows
  end
  return results
end

-- The shop's own statements, as most programs send them: with no key, and one by one in a transaction.
local function order_by_transaction()
  local plain, place = {}, orders.place
  function plain.with()
    return plain
  end
  function plain.atomic(_, steps)
    return pool:transaction(function(conn)
      return run_steps(conn, steps)
    end)
  end
  function orders.place(_, ...)
    return place(plain, ...)
  end
end

-- Requests pass a semaphore of the pool's size in order of arrival, with the pool's patience. The pool behind
-- it has room to spare, so that it never has callers to choose between.
local function serve_first_come(options)
  local stats = pool:stats()
  assert(pool:configure { max = stats.limit })
  gate = assert(semaphore.new(stats.max))
  for _, name in ipairs { "browse", "checkout", "report" } do
    local handler = shop[name]
    shop[name] = function()
      if not gate:wait(options.acquire_timeout) then
        return ngx.exit(503)
      end
      local finished, problem = pcall(handler)
      gate:post()
      assert(finished, problem)
    end
  end
end

---Call it from init_by_lua.
---@param json string the run's `first_come` and `transactions`, and the pool's `options`
function inside.init(json)
  local run = cjson.decode(json)
  pool = shop.init(run.options)
  if run.transactions then
    order_by_transaction()
  end
  if run.first_come then
    serve_first_come(run.options)
  end
  pool:on("resize", function(event)
    decisions[#decisions + 1] = { min = event.min, max = event.max, reason = event.reason }
  end)
  pool:on("policy_error", function(event)
    policy_error = "the policy failed: " .. event.message
  end)
end

---Answers once the pool has its first connections.
function inside.ready()
  local ready, message = pool:wait_ready(20)
  if not ready then
    ngx.status = 503
    ngx.print(message)
  end
end

---Gives the pool the policy that the demo has just written.
function inside.use_policy()
  assert(pool:configure { policy = "festival.lua" })
end

---The pool's figures, and its decisions since the last look.
function inside.look()
  local stats = pool:stats()
  ngx.print(cjson.encode {
    open = stats.idle + stats.busy,
    waiting = stats.waiting + (gate and math.max(0, -gate:count()) or 0),
    policy_error = policy_error,
    decisions = decisions,
  })
  decisions = {}
end

return inside
