-- Runs first in a policy's state. It leaves the globals that a script may use, and gives the policy library
-- its two `host` modules. It returns the questions that can be asked about the script.
local host, seed, G = ...
local getmetatable, setmetatable, pcall, rawget, type = getmetatable, setmetatable, pcall, rawget, type
local date, time = os.date, os.time

local kept = {}
local names = [[_G _VERSION assert error getmetatable ipairs math next pairs pcall rawequal rawget rawlen
  rawset select string table tonumber tostring type unpack]]
for name in names:gmatch("%S+") do
  kept[name] = true
end
kept.os = true
for name in pairs(G) do
  if not kept[name] then
    G[name] = nil
  end
end

G.string.dump = nil
G.unpack = G.unpack or G.table.unpack
G.table.unpack = G.unpack
math.randomseed(seed)

-- The clock is the sample's, so a rehearsal in virtual time sees what production will.
G.os = {
  difftime = os.difftime,
  time = function(fields)
    return fields and time(fields) or math.floor(host.now())
  end,
  date = function(format, at)
    return date(format or "%c", math.floor(at or host.now()))
  end,
}

-- The instruction budget reaches neither a finalizer nor a handler that runs where the error was raised.
function G.setmetatable(object, metatable)
  if type(metatable) == "table" and rawget(metatable, "__gc") ~= nil then
    error("a policy cannot use __gc", 2)
  end
  return setmetatable(object, metatable)
end

local function handle(handler, ok, ...)
  if ok then
    return true, ...
  end
  return false, (handler((...)))
end

function G.xpcall(body, handler, ...)
  return handle(handler, pcall(body, ...))
end

getmetatable("").__metatable = false

local log = host.log

function host.log(...)
  local words = { ... }
  for i = 1, select("#", ...) do
    words[i] = tostring(words[i])
  end
  log(table.concat(words, " "))
end

G.print = host.log

local calendars = {}

function host.announce(windows)
  calendars[windows] = true
end

-- A script may build a new calendar whenever its parameters change.
setmetatable(calendars, { __mode = "k" })

local loaded = { ["cistern.base.host"] = host, ["cistern.policy.host"] = host }

function G.require(name)
  if not loaded[name] then
    local chunk = host.find_module(name == "cistern.policy" and "cistern.policy.init" or name)
    if not chunk then
      error(('a policy can require only "cistern.policy", not "%s"'):format(name), 2)
    end
    loaded[name] = chunk()
  end
  return loaded[name]
end

local require = G.require

-- Each takes the script's function, the time and one value.
local questions = {}

function questions.windows(_, now, most)
  return next(calendars) and require("cistern.policy.window").upcoming(calendars, now, most) or {}
end

function questions.misfit(script, now, pool)
  return next(calendars) and require("cistern.policy.refusals").of_calendars(calendars, script, now, pool)
end

function questions.probe()
  return require "cistern.policy.probe"(questions, calendars, G)
end

return questions
