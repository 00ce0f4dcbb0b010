-- The last ten minutes of each pool, a point for each second, so that a console opens on full plots.
--
-- Each process offers its pulse: a line for each pool, with what the plots need. One of them adds those up each second.
-- A minute is one stored value. For each second it has a line for each pool whose point differs from the last, and then
-- one with the time. A pool's line is its name in JSON, a tab, and its figures, or nothing if it has gone.
local json = require "cistern.output.json"
local metrics = require "cistern.monitor.metrics"
local processes = require "cistern.monitor.processes"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"

local history = {}

local LENGTH = 600

-- A stored point leaves out what is 0.
local BLANK
do
  ---@type table<string, any>
  local pool = { recent = { rates = {}, wait = {}, query = {} } }
  for _, name in ipairs(totals.PLOTTED) do
    pool[name] = 0
  end
  for name in pairs(metrics.RATES) do
    pool.recent.rates[name] = 0
  end
  BLANK = totals.point(pool, 0)
end

local function key(second)
  return ("history:%d"):format(math.floor(second / 60))
end

-- Calls `visit` with what each line has before and after its tab, or with the whole of one that has none.
local function each_line(text, from, visit)
  while from <= #text do
    local stop = text:find("\n", from, true)
    local tab = text:byte(from) == 34 and text:find("\t", from, true)
    visit(text:sub(from, (tab or stop) - 1), tab and text:sub(tab + 1, stop - 1))
    from = stop + 1
  end
end

-- A pool's line in the pulse, for as long as the snapshots give the same gauges.
local offered = setmetatable({}, { __mode = "k" })

---@param id string this process's
---@param pools table<string, table> the gauges of its snapshot
function history.offer(id, pools)
  local lines, count = {}, 0
  for name, gauges in pairs(pools) do
    if not offered[gauges] then
      local shown = tables.pick(gauges, totals.PLOTTED)
      shown.recent = tables.pick(gauges.recent, { "rates", "wait", "query" })
      offered[gauges] = ("%s\t%s\n"):format(json.scalar(name), json.encode(shown))
    end
    count = count + 1
    lines[count] = offered[gauges]
  end
  store.set("pulse:" .. id, table.concat(lines), processes.STALLED_AFTER)
end

local function add_up(parts)
  local sum = {}
  for part in parts:gmatch "[^\n]+" do
    totals.add(sum, json.decode(part))
  end
  local point = totals.point(sum, 0)
  for name, value in pairs(point) do
    point[name] = value ~= 0 and value or nil
  end
  return json.encode(point)
end

-- What this process last worked out. Most pools' parts are the same the next time.
local last = { pulses = "", parts = {}, points = {} }

local function current_points(ids)
  local pulses = {}
  for _, id in ipairs(ids) do
    pulses[#pulses + 1] = store.get("pulse:" .. id)
  end
  local now = { pulses = table.concat(pulses), parts = {}, points = {} }
  if now.pulses ~= last.pulses then
    each_line(now.pulses, 1, function(name, part)
      now.parts[name] = now.parts[name] and now.parts[name] .. "\n" .. part or part
    end)
    for name, parts in pairs(now.parts) do
      now.points[name] = parts == last.parts[name] and last.points[name] or add_up(parts)
    end
    last = now
  end
  return last.points
end

-- As much of a minute as this process has seen, and the points at its end.
local followed = { text = "", points = {} }

local function stored_points(minute)
  if minute:sub(1, #followed.text) ~= followed.text then
    followed = { text = "", points = {} }
  end
  each_line(minute, #followed.text + 1, function(name, point)
    if point then
      followed.points[name] = point ~= "" and point or nil
    end
  end)
  followed.text = minute
  return followed.points
end

---@param second integer Unix time
---@param ids string[] the processes whose pulses count
function history.record(second, ids)
  local points, minute = current_points(ids), store.get(key(second)) or ""
  local before, lines = stored_points(minute), { minute }
  for name, point in pairs(points) do
    lines[#lines + 1] = point ~= before[name] and ("%s\t%s\n"):format(name, point) or nil
  end
  for name in pairs(before) do
    lines[#lines + 1] = not points[name] and name .. "\t\n" or nil
  end
  lines[#lines + 1] = ("%d\n"):format(second)
  store.set(key(second), table.concat(lines), LENGTH)
end

---@param since number Unix time
---@param in_runs? boolean a point then stands for as many `seconds` in a row as were alike
---@return table<string, table[]> the later points of each pool, oldest first
function history.read(since, in_runs)
  local now, lists, decoded, latest = store.time(), {}, {}, {}
  since = math.max(since, now - LENGTH)

  local function add(name, figures, second)
    lists[name] = lists[name] or {}
    local list = lists[name]
    local run = in_runs and latest[name] == figures and list[#list]
    if run and run.time + run.seconds == second then
      run.seconds = run.seconds + 1
      return
    end
    decoded[figures] = decoded[figures] or tables.merge(BLANK, json.decode(figures))
    local point = tables.copy(decoded[figures])
    point.time, point.seconds = second, in_runs and 1 or nil
    list[#list + 1], latest[name] = point, figures
  end

  for minute = math.floor(since / 60), math.floor(now / 60) do
    local stored = {}
    each_line(store.get(key(minute * 60)) or "", 1, function(first, figures)
      local second = not figures and tonumber(first)
      if figures then
        stored[json.decode(first)] = figures ~= "" and figures or nil
      elseif second > since then
        for name, its_figures in pairs(stored) do
          add(name, its_figures, second)
        end
      end
    end)
  end
  return lists
end

return history
