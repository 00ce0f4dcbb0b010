-- The decisions, resizes and leaks of each process. They are stored as they happen, and join those of the departed
-- when their process ends, so that neither a reload nor a crash takes them away.
local store = require "cistern.monitor.store"
local totals = require "cistern.monitor.totals"

---@alias cistern.Journal table<string, { decisions: table[], recent_leaks: table[] }> by pool

local journal = {}

local MOST = { decisions = 128, recent_leaks = 32 }
local LIFE = 30 * 86400
local DEPARTED = "journal:departed"

local function add(sum, more, marks)
  for name, lists in pairs(more or {}) do
    sum[name] = sum[name] or { decisions = {}, recent_leaks = {} }
    for list, most in pairs(MOST) do
      for _, entry in ipairs(lists[list]) do
        table.insert(sum[name][list], totals.add(entry, marks))
      end
      totals.top(sum[name][list], most, "time", "worker")
    end
  end
  return sum
end

---@param id string a process's
---@param own cistern.Journal
---@return boolean stored
function journal.write(id, own)
  return store.set("journal:" .. id, own, LIFE)
end

---Under the lock on the record of the departed.
---@param last cistern.Snapshot
function journal.retire(last)
  local own = store.read("journal:" .. last.id)
  if own then
    store.set("journal:" .. last.id, nil)
    store.set(DEPARTED, add(store.read(DEPARTED) or {}, own, { worker = last.pid, exited = true }), LIFE)
  end
end

---@param snapshots cistern.Snapshot[] the one with no id stands for the departed
---@return cistern.Journal
function journal.read(snapshots)
  local sum, departed = {}, nil
  for _, snapshot in ipairs(snapshots) do
    departed = departed or not snapshot.id and store.read(DEPARTED)
  end
  add(sum, departed or nil)
  -- Read second: a process that departs meanwhile is then missing from one look, and never listed twice.
  for _, snapshot in ipairs(snapshots) do
    local marks = { worker = snapshot.pid, draining = snapshot.state == "draining" or nil }
    marks.exited = snapshot.state == "gone" or nil
    add(sum, snapshot.id and store.read("journal:" .. snapshot.id), marks)
  end
  return sum
end

return journal
