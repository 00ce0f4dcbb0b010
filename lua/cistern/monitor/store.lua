-- Where the processes of one server leave things for each other: a shared dictionary in an nginx
-- worker, and otherwise a table that only this process sees. Values are JSON, numbers or lines of text.
local core = require "cistern.core"
local json = require "cistern.output.json"
local loops = require "cistern.loops"
local tables = require "cistern.base.tables"

-- A dictionary outlives a reload, so it may hold what another release wrote.
local PREFIX = "monitor.1:"
local LOCK_LIFE = 2
local COMPLAINT_INTERVAL = 60

local ngx = rawget(_G, "ngx")

local store = {}

---The name of the shared dictionary.
---nginx lets no dictionary be in both its http and its stream block, nor two have one name.
store.DICTIONARY = loops.in_nginx and ngx.config.subsystem == "stream" and "cistern_stream" or "cistern"

-- The part of ngx.shared.DICT that is used here.
local private = { values = {}, expiries = {} }

function private:get(key)
  return (self.expiries[key] or 0) > core.now() and self.values[key] or nil
end

function private:safe_set(key, value, life)
  self.values[key] = value
  self.expiries[key] = value and (life and life > 0 and core.now() + life or math.huge)
  return true
end

function private:safe_add(key, value, life)
  return not self:get(key) and self:safe_set(key, value, life)
end

function private:incr(key, step)
  self.values[key] = self.values[key] + step
  return self.values[key]
end

function private:get_keys(_)
  self:flush_expired()
  return tables.keys(self.values)
end

function private:flush_expired()
  for key in pairs(self.values) do
    if not self:get(key) then
      self:safe_set(key, nil)
    end
  end
end

local dictionary = private

---@param shared? table a dictionary of nginx's
function store.share(shared)
  -- Whatever the master process left is not this worker's.
  private.values, private.expiries = {}, {}
  dictionary = shared or private
end

---Whether other processes see what is stored.
---@return boolean
function store.is_shared()
  return dictionary ~= private
end

---Unix time.
---@return number
function store.time()
  return loops.in_nginx and ngx.now() or os.time()
end

---@param key string
---@return any
function store.get(key)
  return (dictionary:get(PREFIX .. key))
end

---@param key string
---@return table?
function store.read(key)
  local text = store.get(key)
  return text and json.decode(text)
end

---What follows `start` in each key that begins with it.
---@param start string
---@return string[]
function store.list(start)
  local found = {}
  start = PREFIX .. start
  for _, key in ipairs(dictionary:get_keys(0)) do
    found[#found + 1] = key:sub(1, #start) == start and key:sub(#start + 1) or nil
  end
  return found
end

local complained_at = -math.huge

---A value with a `life` is one that can be done without, and goes first when the dictionary is full.
---@param key string
---@param value any a table is stored as JSON, and nil removes the key
---@param life? number seconds
---@return boolean stored
function store.set(key, value, life)
  value = type(value) == "table" and json.encode(value) or value
  if dictionary:safe_set(PREFIX .. key, value, life or 0) then
    return true
  elseif core.now() - complained_at > COMPLAINT_INTERVAL then
    complained_at = core.now()
    ngx.log(
      ngx.ERR,
      "cistern: lua_shared_dict ",
      store.DICTIONARY,
      " is full, so figures are missing: make it larger"
    )
  end
  if life then
    return false
  end
  for _, kind in ipairs { "lists:", "history:", "pulse:" } do
    for _, name in ipairs(store.list(kind)) do
      store.set(kind .. name, nil)
    end
  end
  return dictionary:safe_set(PREFIX .. key, value, 0) or false
end

---True for the first process that asks, and then for none until `life` has passed.
---@param key string
---@param life number
---@param text? string what the key then holds
---@return boolean
function store.claim(key, life, text)
  return dictionary:safe_add(PREFIX .. key, text or true, life) or false
end

---@param key string
---@return integer one more than before
function store.count(key)
  dictionary:safe_add(PREFIX .. key, 0)
  return dictionary:incr(PREFIX .. key, 1) or 0
end

---Runs `change`, which must not wait, unless another process holds the lock.
---@param lock string
---@param change fun(): boolean
---@return boolean changed
function store.exclusively(lock, change)
  if not store.claim("lock:" .. lock, LOCK_LIFE) then
    return false
  end
  local changed = change()
  store.set("lock:" .. lock, nil)
  return changed
end

---nginx frees expired values only from the end of its queue, where a lasting one can block the way.
function store.sweep()
  dictionary:flush_expired()
end

---Waits for other processes to make `done` true, if this code can wait.
---@param timeout number
---@param done fun(): any
---@param every? number the seconds between two tries
---@return any
function store.await(timeout, done, every)
  local deadline, result = core.now() + timeout, done()
  while
    not result
    and core.now() < deadline
    and select(3, loops.wait_signal(nil, every or 0.02)) == "pending"
  do
    result = done()
  end
  return result
end

return store
