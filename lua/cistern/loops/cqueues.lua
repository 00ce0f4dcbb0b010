-- Waiting in cqueues. One coroutine in each controller watches the core's descriptor while any call is out,
-- so a reply wakes only its own caller.
local core = require "cistern.core"
local tickets = require "cistern.loops.tickets"

local adapter = {}

local cqueues, condition
local pumps = setmetatable({}, { __mode = "k" })

local function run_pump(pump, descriptor)
  while pump.waiting > 0 do
    tickets.run()
    cqueues.poll(descriptor, pump.idle)
  end
  pump.running = false
end

---@type cistern.Loop
local loop = {
  wait = function(call)
    local ticket = core.enlist(call)
    if not ticket then
      return
    end
    local controller = cqueues.running()
    local pump = pumps[controller] or { waiting = 0, idle = condition.new() }
    pumps[controller] = pump
    if not pump.running then
      controller:wrap(run_pump, pump, { pollfd = assert(core.loop_fd()), events = "r" })
      pump.running = true
    end
    local ended = condition.new()
    tickets.wakers[ticket] = function()
      ended:signal()
    end
    pump.waiting = pump.waiting + 1
    repeat
      ended:wait()
    until core.wait_is_over(call)
    pump.waiting = pump.waiting - 1
    if pump.waiting == 0 then
      pump.idle:signal()
    end
  end,
}

---@param module table the loaded cqueues
---@return cistern.Loop? loop if a controller is running this coroutine
function adapter.find(module)
  if not module.running() then
    return nil
  end
  cqueues, condition = module, condition or require "cqueues.condition"
  return loop
end

return adapter
