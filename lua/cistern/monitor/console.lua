-- The console as one page: page.html, with the files that it names in {{braces}} put in their place.
local directory = debug.getinfo(1, "S").source:match "^@(.*)%.lua$" .. "/"

local function read(name)
  local file = assert(io.open(directory .. name, "rb"))
  local content = file:read "*a"
  file:close()
  return content
end

return (read("page.html"):gsub("/%* {{([%w.]+)}} %*/", read))
