-- Finds HikariCP and pgJDBC, as Debian packages them.
local bench = require "bench.harness"
local lfs = require "lfs"

---@return string? flag java's --class-path
---@return string? absent what is missing
return function()
  local jars = {}
  for index, name in ipairs { "HikariCP", "postgresql", "slf4j-api", "slf4j-nop" } do
    jars[index] = ("/usr/share/java/%s.jar"):format(name)
    if not lfs.attributes(jars[index]) then
      return nil, jars[index] .. " is not installed"
    end
  end
  if not bench.has "javac" then
    return nil, "no JDK is installed"
  end
  return "--class-path=" .. table.concat(jars, ":")
end
