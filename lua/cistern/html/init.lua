-- What the console and the reports share: text that stays text, and the files that their pages hold.
local files = require "cistern.base.files"
local terminal = require "cistern.output.terminal"

local html = {}

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }
local ROOT = debug.getinfo(1, "S").source:match "^@(.*)html/init%.lua$"

---Bytes that are not UTF-8, and marks that could reorder a line, are spelled out.
---@param text string
---@return string
function html.escape(text)
  return (terminal.printable((text:gsub("%c", " "))):gsub("[&<>\"']", ENTITIES))
end

---@param path string of a file that is installed with the modules, from the folder `cistern`
---@return string
function html.read(path)
  return (assert(files.read(ROOT .. path)))
end

return html
