-- Where the checkout and its build are, and how a child process finds the working copy of cistern.

local lfs = require "lfs"

local paths = {}

local function absolute(path, base)
  return path:sub(1, 1) == "/" and path or base .. "/" .. path
end

local this_file = absolute(debug.getinfo(1, "S").source:sub(2), lfs.currentdir()):gsub("/%./", "/")

paths.root = this_file:match "^(.*)/spec/support/paths%.lua$"
paths.build = absolute(os.getenv "CISTERN_BUILD" or "build", paths.root)
--- "lua5.4" or "luajit": the running interpreter.
paths.runtime = package.loaded.jit and "luajit" or "lua5.4"
paths.lua_path = ("@/lua/?.lua;@/lua/?/init.lua;@/?.lua;@/?/init.lua;;"):gsub("@", { ["@"] = paths.root })

function paths.lua_cpath(runtime)
  return ("%s/%s/?.so;;"):format(paths.build, runtime)
end

--- Loads one of the modules in spec/support/native.
function paths.native(name)
  local library = ("%s/support/%s/%s.so"):format(paths.build, paths.runtime, name)
  local open, message = package.loadlib(library, "luaopen_" .. name)
  return assert(open, ("%s (run `make support`)"):format(tostring(message)))()
end

return paths
