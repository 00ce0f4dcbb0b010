-- Waiting in cqueues. One coroutine in each controller watches the core's descriptor while any call is out,
-- so a reply wakes only its own caller.
local core = require "cistern.core"
local tickets = require "cistern.loops.tickets"

local adapter = {}

local cqueues, condition
local pollers = setmetatable({}, { __mode = "k" })

local function run_poller(poller, descriptor)
  while poller.waiting > 0 do
    tickets.run()
    cqueues.poll(descriptor, poller.idle)
  end
  poller.running = false
end

---@type cistern.Loop
local loop = {
  wait = function(call, waits)
    local ticket = core.new_ticket(call)
    if not ticket then
      return
    end
    local controller = cqueues.running()
    local poller = pollers[controller] or { waiting = 0, idle = condition.new() }
    pollers[controller] = poller
    if not poller.running then
      controller:wrap(run_poller, poller, { pollfd = assert(core.loop_fd()), events = "r" })
      poller.running = true
    end
    local ended = condition.new()
    tickets.wakers[ticket] = function()
      ended:signal()
    end
    poller.waiting = poller.waiting + 1
    if waits then
      waits[call] = ticket
    end
    repeat
      ended:wait()
    until not tickets.wakers[ticket]
    poller.waiting = poller.waiting - 1
    if poller.waiting == 0 then
      poller.idle:signal()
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
