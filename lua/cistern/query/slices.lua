-- Reading a large result a slice at a time, with a turn of the event loop after each.
local core = require "cistern.core"

local pause, take_more = core.pause_call, core.take_more

local slices = {}

---Lets the loop serve its other work. The call holds the result, and lets it go if the caller vanishes meanwhile.
---@param loop cistern.Loop
---@param call userdata
function slices.give_way(loop, call)
  if not loop.blocks then
    pause(call)
    loop.wait(call)
  end
end

---Takes what `core.take_rows` or `core.take_json` gave, and gives what it would have with no pause.
---@param loop cistern.Loop
---@param call userdata
---@param rows any
---@param extra any
---@param code any at a pause, what the next slice needs
---@param details? table
---@return any rows false if a type has no plan
---@return any extra those types, the shape's second value, or a message
---@return string? code
---@return table? details
function slices.finish(loop, call, rows, extra, code, details)
  while rows == false and not extra do
    slices.give_way(loop, call)
    rows, extra, code, details = take_more(call, code)
  end
  return rows, extra, code, details
end

return slices
