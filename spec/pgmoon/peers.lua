-- pgmoon and Lapis are not needed for the tests. Where they are found, more tests run.
local peers = {}

--- Entries for package.path that give the module `name`: from the directory in `variable`, or else installed.
function peers.path(name, variable)
  local directory = os.getenv(variable)
  local path = directory and ("%s/?.lua;%s/?/init.lua"):format(directory, directory) or package.path
  return package.searchpath(name, path) and path
end

return peers
