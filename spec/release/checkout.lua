-- A scratch git repository that holds this working tree, so that packaging is tested as a new user meets it.

local cjson = require "cjson"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local checkout = {}

--- Runs a command without the settings of the make that runs the tests, and returns its output.
function checkout.run(command)
  local env = { LTO = "" }
  for name in ("MAKEFLAGS MAKELEVEL MFLAGS BUILD LUA LUA_PATH LUA_CPATH"):gmatch "%S+" do
    env[name] = false
  end
  for name, value in pairs(command.env or {}) do
    env[name] = value
  end
  command.env, command.timeout = env, 240
  return process.check(command)
end

function checkout.copy()
  local directory = process.directory "cistern"
  local script = [[
    tar -C "$0" -c Makefile LICENSE core docs lua mk rockspec scripts spec | tar -x &&
    git init -q && git add . && git -c user.name=spec -c user.email= -c commit.gpgsign=false commit -qm copy]]
  checkout.run { "sh", "-c", script, paths.root, directory = directory }
  return directory
end

--- Has an installed `cistern` command rehearse a policy, which needs its second C module.
function checkout.simulate(command, policy)
  local trace = process.file("trace.csv", "time,count\n1772359200,60\n1772359260,60\n")
  for _, word in ipairs { "simulate", policy, "--trace", trace, "--no-compare", "--json" } do
    command[#command + 1] = word
  end
  return cjson.decode(checkout.run(command)).policy.served
end

return checkout
