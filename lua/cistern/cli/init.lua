-- The frame of the `cistern` command: picks a subcommand, parses its arguments and gives the exit status.

local argparse = require "argparse"
local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"

---The module `cistern.cli.NAME`. `run` returns an exit status and any message. For bad usage or input it throws,
---or returns no status.
---@class cistern.Command
---@field define fun(parser: table) adds its arguments to an argparse parser
---@field run fun(args: table): integer?, string?

local cli = {}

local COMMANDS = {
  { name = "check", summary = "Load a policy, try it on samples and list its next windows." },
  { name = "simulate", summary = "Replay a traffic trace against a policy, in virtual time." },
  { name = "review", summary = "Tell from a recording when callers suffered, and why." },
  { name = "tune", summary = "Measure throughput against pool size on a real database." },
  { name = "top", summary = "Watch running pools." },
  { name = "guard", summary = "Watch a database's sessions and enforce limits on them." },
}

local function overview()
  local lines = { "Usage: cistern COMMAND [ARGUMENTS]", "", "Commands:" }
  for _, command in ipairs(COMMANDS) do
    lines[#lines + 1] = ("   %-10s %s"):format(command.name, command.summary)
  end
  lines[#lines + 1] =
    "\n`cistern COMMAND --help` lists a command's options; `cistern --version` gives the version."
  lines[#lines + 1] = "Exit status: 0 done, 1 a check failed, 2 bad usage or input.\n"
  return table.concat(lines, "\n")
end

local function run_until_interrupted(module, args)
  local finished, status, message = xpcall(module.run, debug.traceback, args)
  if not finished and tostring(status):find("^[^\n]*interrupted!\n") then -- how the interpreter reports Ctrl-C
    io.stderr:write("\n")
    return exit_status.INTERRUPTED
  elseif not finished then
    error(status, 0)
  end
  return status, message
end

local function run(command, words)
  local module = require("cistern.cli." .. command.name) ---@type cistern.Command
  local parser = argparse("cistern " .. command.name, command.summary):help_max_width(100)
  module.define(parser)

  local parsed, args = parser:pparse(words)
  if not parsed then
    io.stderr:write(("cistern %s: %s\nTry `cistern %s --help`.\n"):format(command.name, args, command.name))
    return exit_status.BAD_INPUT
  end
  local status, message = exceptions.protect(run_until_interrupted, module, args)
  if message then
    io.stderr:write(("cistern %s: %s\n"):format(command.name, message))
  end
  return status or exit_status.BAD_INPUT
end

---@param argv string[] the words after the program's name
---@return integer status
function cli.main(argv)
  local name, words = argv[1], { (table.unpack or unpack)(argv, 2) }
  if name == "help" and words[1] then
    name, words = words[1], { "--help" }
  end

  for _, command in ipairs(COMMANDS) do
    if command.name == name then
      return run(command, words)
    end
  end
  if name == "--help" or name == "-h" or name == "help" then
    io.stdout:write(overview())
    return exit_status.DONE
  elseif name == "--version" then
    io.stdout:write("cistern ", require("cistern.core").version, "\n")
    return exit_status.DONE
  end
  io.stderr:write(name and ("cistern: unknown command '%s'\n\n"):format(name) or "", overview())
  return exit_status.BAD_INPUT
end

return cli
