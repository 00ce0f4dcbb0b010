-- The frame of the `cistern` command: picks a subcommand, parses its arguments and gives the exit status.

local argparse = require "argparse"

---The module `cistern.cli.NAME`. `run` returns an exit status, or nil and a message for bad usage or input.
---@class cistern.Command
---@field define fun(parser: table) adds its arguments to an argparse parser
---@field run fun(args: table): integer?, string?

local cli = { DONE = 0, CHECK_FAILED = 1, BAD_INPUT = 2, INTERRUPTED = 130 }

local COMMANDS = {
  { name = "check", summary = "Load a policy, try it on samples and list its next windows." },
  { name = "simulate", summary = "Replay a traffic trace against a policy, in virtual time." },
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

local function run(command, words)
  local module = require("cistern.cli." .. command.name) ---@type cistern.Command
  local parser = argparse("cistern " .. command.name, command.summary):help_max_width(100)
  module.define(parser)

  local parsed, args = parser:pparse(words)
  if not parsed then
    io.stderr:write(("cistern %s: %s\nTry `cistern %s --help`.\n"):format(command.name, args, command.name))
    return cli.BAD_INPUT
  end
  local finished, status, message = xpcall(module.run, debug.traceback, args)
  if not finished and tostring(status):find("^[^\n]*interrupted!\n") then -- how the interpreter reports Ctrl-C
    io.stderr:write("\n")
    return cli.INTERRUPTED
  elseif not finished then
    error(status, 0)
  elseif message then
    io.stderr:write(("cistern %s: %s\n"):format(command.name, message))
  end
  return status or cli.BAD_INPUT
end

---An argparse converter for a number from `low` to `high`.
---@param flag string for the message
---@param low number
---@param high number
---@param whole? boolean
---@return fun(text: string): number?, string?
function cli.number(flag, low, high, whole)
  return function(text)
    local value = tonumber(text)
    if value and value >= low and value <= high and not (whole and value % 1 ~= 0) then
      return whole and math.floor(value) or value
    end
    local kind = whole and "a whole number" or "a number"
    return nil, ("%s must be %s from %.14g to %.14g, not '%s'"):format(flag, kind, low, high, text)
  end
end

---An argparse converter for a duration such as "250ms". It gives seconds.
---@param flag string for the message
---@return fun(text: string): number?, string?
function cli.duration(flag)
  return function(text)
    local seconds, message = require("cistern.core").duration(flag, text)
    return seconds, message
  end
end

---An argparse converter for NAME=VALUE.
---@param flag string for the message
---@return fun(text: string): { name: string, value: string }?, string?
function cli.pair(flag)
  return function(text)
    local name, value = text:match("^([%a_][%w_]*)=(.*)$")
    return name and { name = name, value = value }, ("%s takes NAME=VALUE, not '%s'"):format(flag, text)
  end
end

---Turns the pairs of `--param` into a script's parameters.
---@param list { name: string, value: string }[]
---@return table
function cli.params(list)
  local params = {}
  for _, param in ipairs(list) do
    local number = tonumber(param.value)
    params[param.name] = number and math.abs(number) < math.huge and number or param.value
    if param.value == "true" or param.value == "false" then
      params[param.name] = param.value == "true"
    end
  end
  return params
end

---@param argv string[] the words after the program's name
---@return integer status
function cli.main(argv)
  local name, words = argv[1], {}
  for i = 2, #argv do
    words[i - 1] = argv[i]
  end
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
    return cli.DONE
  elseif name == "--version" then
    io.stdout:write("cistern ", require("cistern.core").version, "\n")
    return cli.DONE
  end
  io.stderr:write(name and ("cistern: unknown command '%s'\n\n"):format(name) or "", overview())
  return cli.BAD_INPUT
end

return cli
