local simulator = require "cistern.simulator"

---Draws a bar on standard error if that is a terminal. Without a fraction, wipes it.
---@param fraction? number
---@param label? string
return function(fraction, label)
  if simulator.stderr_is_terminal() then
    local filled = math.floor(math.min(fraction or 0, 1) * 30)
    local bar = fraction and ("[%s%s] %s"):format(("#"):rep(filled), ("-"):rep(30 - filled), label) or ""
    io.stderr:write("\r", bar, "\27[K")
  end
end
