-- The option `credentials`. The core says when to fetch; this calls the function, and reads what it gives.
-- No message shows a value or a key from it, since any could be the secret.
local core = require "cistern.core"
local default_log = require "cistern.pool.default_log"
local errands = require "cistern.loops.errands"
local exceptions = require "cistern.base.exceptions"

local throw = exceptions.throw

-- In units of connect_timeout. After one the core asks again, and until this many it still takes a late answer.
local PATIENCE = 4

-- The core asks for a renewal by this share of valid_for. One that starts AWAY seconds later found the program away.
local RENEWED_BY, AWAY = 0.75, 0.5

local FIELDS = { user = true, password = true, valid_for = true }

local credentials = {}

---@class cistern.CredentialsSource
---@field fetch function
---@field errors cistern.core.Events not a hook, which would cost every call, and in nginx a timer
---@field late_at? number this and the next hold for the first fetch after one that worked
---@field user_expires? number
---@field closed? boolean

---@type table<userdata, cistern.CredentialsSource> by pool
local sources = {}

local function read_text(given, name)
  local value = given[name]
  if value == nil or value == core.null then
    return nil
  elseif type(value) ~= "string" then
    throw("%s must be a string, not a %s", name, type(value))
  elseif value:find("\0", 1, true) then
    throw("%s contains a zero byte", name)
  end
  return value
end

local function read_seconds(value)
  if value == nil or value == core.null then
    return nil
  end
  local seconds = core.duration("valid_for", value)
    or throw 'valid_for must be a number of seconds that is not negative, or a duration such as "15m"'
  return math.max(seconds, 1e-9)
end

local function describe(problem)
  if type(problem) == "string" then
    return problem
  end
  return problem == nil and "the function returned nothing" or "the function failed with a " .. type(problem)
end

local function read(source, returned, given, problem)
  if not returned then
    throw("%s", describe(given or false))
  elseif not given then
    throw("%s", describe(problem))
  elseif type(given) ~= "table" then
    throw("the function must return a table with user, password or valid_for, not a %s", type(given))
  end
  for key in pairs(given) do
    if not FIELDS[key] then
      throw "the function's table may have only the fields user, password and valid_for"
    end
  end
  local user, password, seconds =
    read_text(given, "user"), read_text(given, "password"), read_seconds(given.valid_for)
  source.late_at = seconds and core.now() + RENEWED_BY * seconds + AWAY
  source.user_expires = user and seconds and core.now() + seconds
  return true, user, password, seconds
end

local function finish(handle, id, unharmed, ok, ...)
  if unharmed and ok then
    return core.end_fetch(handle, id, nil, ...)
  end
  core.end_fetch(handle, id, unharmed and (...) or "the function's table could not be read")
end

local function log_errors(handle, source)
  for _, event in source.errors.next, source.errors do
    default_log.credentials_error(core.pool_name(handle), event)
  end
end

local function has_callers(handle)
  return core.stats(handle).waiting > 0
end

local function new_errand(handle, source, id)
  local timeout = tonumber(core.configured(handle):get "connect_timeout")
  local now = core.now()
  local drop_at, ended = now + PATIENCE * timeout, false
  local late, urgent = now > (source.late_at or math.huge), now > (source.user_expires or math.huge)
  source.late_at, source.user_expires = nil, nil
  return {
    handle = handle,
    patience = timeout,
    late = late,
    urgent = urgent, -- a store takes an expired user's rights away, from its open sessions too
    run = function()
      finish(handle, id, pcall(exceptions.protect, read, source, pcall(source.fetch)))
      ended = true
      log_errors(handle, source)
    end,
    is_wanted = function(exiting)
      return not ended
        and sources[handle] == source
        and core.now() < drop_at
        and (not (exiting or source.closed) or has_callers(handle))
    end,
  }
end

local function remove(handle)
  if sources[handle] then
    sources[handle].errors:select("credentials_error", false)
  end
  sources[handle] = nil
  errands.set_source(handle, nil)
end

local function take(handle, source, exiting)
  log_errors(handle, source)
  if source.closed and core.stats(handle).total == 0 and not has_callers(handle) then
    return remove(handle)
  end
  -- Once the core knows of a close, it asks only for what the close needs.
  local leaving = exiting or source.closed and not core.stats(handle).is_closed
  local id = (not leaving or has_callers(handle)) and core.begin_fetch(handle)
  return id and new_errand(handle, source, id) or nil
end

---Whether the option asks for a change. Giving the pool its own function again must not discard what that fetched.
---@param handle? userdata the pool's, if it exists yet
---@param given any
---@return boolean
function credentials.is_new(handle, given)
  return given ~= nil and not (sources[handle] and sources[handle].fetch == given)
end

---Adds the option to those for the core. Throws if it is wrong.
---@param options cistern.core.Options
---@param fetch any nil for none
function credentials.prepare(options, fetch)
  if fetch and type(fetch) ~= "function" then
    throw("credentials must be a function or false, not a %s", type(fetch))
  end
  core.set_credentials(options, fetch and errands.signal or nil)
end

---Once the core has taken those options.
---@param handle userdata
---@param fetch? function|false
function credentials.commit(handle, fetch)
  remove(handle)
  if not fetch then
    return
  end
  local source = { fetch = fetch, errors = core.subscribe(handle) }
  source.errors:select("credentials_error", true)
  sources[handle] = source
  errands.set_source(handle, function(exiting)
    return take(handle, source, exiting)
  end)
end

---The pool is closing. Its function is called only for callers that it has accepted.
---@param handle userdata
function credentials.close(handle)
  if sources[handle] then
    sources[handle].closed = true
  end
end

return credentials
