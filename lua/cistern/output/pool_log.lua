-- A line about a pool in the process's log. It stays one line, whatever the text holds.
local write_to_log = require "cistern.output.log"

---@param pool string its name
---@param text string
---@param level "error"|"warn"|"info"
return function(pool, text, level)
  write_to_log(("cistern: pool '%s': %s"):format(pool, text):gsub("%c", "?"), level)
end
