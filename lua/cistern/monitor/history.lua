-- The last ten minutes of each pool, a point for each second, so that a console opens on full plots.
-- A minute is one stored value, with a line for each second.
local json = require "cistern.output.json"
local store = require "cistern.monitor.store"
local totals = require "cistern.monitor.totals"

local history = {}

local LENGTH = 600

local function key(second)
  return ("history:%d"):format(math.floor(second / 60))
end

---@param second integer Unix time
---@param pools table<string, table> from totals.of
function history.record(second, pools)
  local points = {}
  for name, pool in pairs(pools) do
    points[name] = totals.point(pool, second)
  end
  local line = ("%d %s\n"):format(second, json.encode(points))
  store.set(key(second), (store.get(key(second)) or "") .. line, LENGTH)
end

---@param since number Unix time
---@return table<string, table[]> the later points of each pool, oldest first
function history.read(since)
  local now, lists = store.time(), {}
  since = math.max(since, now - LENGTH)
  for minute = math.floor(since / 60), math.floor(now / 60) do
    for second, points in (store.get(key(minute * 60)) or ""):gmatch "(%d+) ([^\n]*)" do
      for name, point in pairs(tonumber(second) > since and json.decode(points) or {}) do
        lists[name] = lists[name] or {}
        table.insert(lists[name], point)
      end
    end
  end
  return lists
end

return history
