-- Writes made-up recordings, by the manual's account of the format.
local cjson = require "cjson"
local process = require "spec.support.process"

local recordings = { START = 1794355200 } -- 2026-11-11 00:00 UTC

local function digits(value)
  value = math.floor(value + 0.5)
  local text, leading = string.char(35 + value % 64), math.floor(value / 64)
  while leading > 0 do
    text, leading = string.char(99 + leading % 24) .. text, math.floor(leading / 24)
  end
  return text
end

local function seconds(value)
  return value and value >= 1e-6 and 1 + 32 * math.log(value * 1e6) / math.log(2) or 0
end

local function offset(code, from)
  local difference = math.floor(code + 0.5) - math.floor(from + 0.5)
  return difference >= 0 and 2 * difference or -2 * difference - 1
end

local function group(values, count)
  local texts = {}
  for i = 1, count do
    texts[i] = digits(values[i] or 0)
  end
  while texts[#texts] == "#" do
    texts[#texts] = nil
  end
  return table.concat(texts)
end

local function kind_group(id, k)
  local released = k.released or (k.arrivals or 0) - (k.timeouts or 0) - (k.rejected or 0)
  local held = released * (k.hold or 0)
  -- stylua: ignore
  return group({
    id, k.arrivals, released, seconds(held), 16 * (k.variation or 0), seconds(released > 0 and (k.least_hold or k.hold)),
    offset(seconds(k.busy_seconds or held), seconds(held)), 16 * (k.company or 0), 16 * (k.company_deviation or 0),
    k.correlation and 31.5 * (1 + k.correlation) or 32, 63 * (k.outside or 0), k.busy or held, k.waiting, seconds(released * (k.wait or 0)),
    seconds(k.longest_wait or k.wait), k.timeouts, k.rejected, k.errors, k.query_timeouts, 63 * (k.keyed or 0),
    63 * (k.hot or 0), 16 * (k.hot_keys or 0),
  }, 22), k.busy or held
end

local function pool_group(time, s, busy, waiting)
  local open = s.open or math.max(math.ceil(busy), 2)
  local flags = (s.paused and 1 or 0) + (s.down and 2 or 0) + (s.overridden and 4 or 0)
  -- stylua: ignore
  return group({
    time, s.min or 2, s.max or 10, seconds(open * (1 + (s.late or 0))), open, busy, waiting,
    s.waiting_at_cap, s.waiting_for_key, s.opened,
    seconds((s.opened or 0) * (s.connect_time or 0.005)), s.connect_errors, flags, s.fleet_share, s.leaked, s.late,
  }, 16)
end

local made = 0

--- Writes one process's file, and returns its folder and its path.
---   folder, start, pool, process, part, host, version: all optional
---   options, clients: the settings, as text
---   kinds: { [name] = more fields of its declaration }; a kind is a client's unless it says otherwise
---   events: a list, each with `at`, its seconds from the start
---   seconds, and second(t) for t from 0: nil for a gap, or the pool's fields and `kinds`, by name. For a kind, `hold`
---     and `wait` are means, `outside`, `keyed` and `hot` are shares, and `released` is by default all that were not refused
---   killed: it has no `end`
function recordings.write(plan)
  made = made + 1
  local folder, start = plan.folder or process.directory "recording", plan.start or recordings.START
  local id, ids, count = plan.process or ("%016x"):format(made), {}, 0
  local lines = {}
  local function add(fields, more)
    for key, value in pairs(more or {}) do
      fields[key] = value
    end
    fields.time, fields.at = start + (fields.at or 0), nil
    lines[#lines + 1] = cjson.encode(fields)
  end
  add({ format = "cistern-recording", version = plan.version or 1, pool = plan.pool or "default" }, {
    process = id,
    part = plan.part or 1,
    host = plan.host or "0badcafe",
    pid = 1000 + tonumber(id:sub(-3), 16),
  })
  add { type = "settings", options = plan.options or { min = "2", max = "10" }, clients = plan.clients }
  for t = 0, plan.seconds - 1 do
    for _, event in ipairs(plan.events or {}) do
      if math.floor(event.at) == t then
        add({}, event)
      end
    end
    local second, groups, busy, waiting = plan.second(t), {}, 0, 0
    for name, kind in pairs(second and second.kinds or {}) do
      if not ids[name] then
        ids[name], count = count, count + 1
        add(
          { type = "kind", id = ids[name], name = name, client = true, at = t },
          plan.kinds and plan.kinds[name]
        )
      end
      local text, held = kind_group(ids[name], kind)
      groups[#groups + 1], busy, waiting = " " .. text, busy + held, waiting + (kind.waiting or 0)
    end
    lines[#lines + 1] = second and pool_group(start + t, second, busy, waiting) .. table.concat(groups) or nil
  end
  if not plan.killed then
    add { type = "end", at = plan.seconds }
  end
  local path = ("%s/%s-%s-%d.cistern"):format(folder, os.date("!%Y%m%dT%H%M%SZ", start), id, plan.part or 1)
  local file = assert(io.open(path, "wb"))
  assert(file:write(table.concat(lines, "\n"), "\n"))
  file:close()
  return folder, path
end

return recordings
