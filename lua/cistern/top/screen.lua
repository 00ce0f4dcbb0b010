-- The status documents of one server or several as lines for a terminal.
local figures = require "cistern.output.figures"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local totals = require "cistern.monitor.totals"
local work = require "cistern.monitor.work"

---@class cistern.Line
---@field text string
---@field style? "heading"|"faint"|"ok"|"warning"|"critical"

local screen = {}

local BARS = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }
local STYLES = { heading = "1", faint = "2", ok = "32", warning = "33", critical = "1;31" }
local WIDEST_NAME = 32
local REST = "(the rest)"
local OUTCOMES = { incomplete = "so far: ", no_effect = "no effect: ", failed = "failed: " }

local unpack = table.unpack or rawget(_G, "unpack")
local count, printable = figures.short_number, terminal.printable

local function duration(seconds)
  return figures.duration(seconds, true)
end

local function clock(time)
  return os.date("%H:%M:%S", math.floor(time))
end

local function tabulate(headings, alignment, rows)
  table.insert(rows, 1, headings)
  local lines = tables.map(terminal.columns(rows, alignment, WIDEST_NAME), function(line)
    return { text = line }
  end)
  lines[1].style = "heading"
  return lines
end

-- Each server's part of each pool, by the pool's name.
local function parts_by_name(servers)
  local by_name = {}
  for _, server in ipairs(servers) do
    for _, pool in ipairs(server.status and server.status.pools or {}) do
      by_name[pool.name] = by_name[pool.name] or {}
      table.insert(by_name[pool.name], { server = server, pool = pool })
    end
  end
  return by_name
end

local function merged(parts, list)
  local by_key, entries = {}, {}
  for _, part in ipairs(parts) do
    local holder = list.within and (part.pool[list.within] or {}) or part.pool
    for _, entry in ipairs(holder[list.list] or {}) do
      local id = list.key and entry[list.key] or entry
      if not by_key[id] then
        by_key[id] = { place = #parts > 1 and part.server.label .. " " or "" }
        entries[#entries + 1] = by_key[id]
      end
      totals.add(by_key[id], entry)
    end
  end
  return entries
end

local function overview(parts)
  local rows, all = {}, { label = "all" }
  for index, part in ipairs(parts) do
    local pool, recent = part.pool, part.pool.recent
    rows[index] = tables.pick(pool, { "busy", "total", "min", "max", "limit", "waiting" })
    rows[index].served, rows[index].refused = recent.throughput, recent.timeout_rate + recent.rejection_rate
    totals.add(all, rows[index])
    rows[index].label, rows[index].wait, rows[index].query =
      part.server.label, recent.wait_p99, recent.query_p99
    all.wait, all.query = math.max(all.wait or 0, recent.wait_p99), math.max(all.query or 0, recent.query_p99)
  end
  rows[#rows + 1] = #parts > 1 and all or nil
  return tabulate(
    { "SERVER", "OK/S", "REFUSED/S", "BUSY/OPEN", "SIZE/LIMIT", "QUEUE", "WAIT99", "SQL99" },
    "<>>>>>>>",
    tables.map(rows, function(row)
      local used, sizes =
        ("%d/%d"):format(row.busy, row.total), ("%d-%d/%d"):format(row.min, row.max, row.limit)
      local waiting, wait, query = count(row.waiting), duration(row.wait), duration(row.query)
      return { row.label, count(row.served), count(row.refused), used, sizes, waiting, wait, query }
    end)
  )
end

local PLOTS = {
  { label = "served/s", format = count, "throughput" },
  { label = "open", format = count, "total" },
  { label = "wait p99", format = duration, largest = true, "wait_p99" },
  { label = "refused/s", format = count, "timeout_rate", "rejection_rate" },
}

-- Each server's seconds are counted back from its own clock, so that clocks need not agree.
local function plotted_value(plot, parts, age)
  local sum
  for _, part in ipairs(parts) do
    local points, second = part.server.history[part.pool.name], math.floor(part.server.status.time) - age
    local point = points[second] or points[second - 1]
    for _, field in ipairs(point and plot or {}) do
      sum = plot.largest and math.max(sum or 0, point[field]) or (sum or 0) + point[field]
    end
  end
  return sum or false
end

local function sparkline(plot, parts, length)
  local values, peak = {}, 0
  for index = 1, length do
    values[index] = plotted_value(plot, parts, length - index)
    peak = math.max(peak, values[index] or 0)
  end
  local bars = tables.map(values, function(value)
    return value and BARS[peak > 0 and 1 + math.ceil(value / peak * (#BARS - 1)) or 1] or " "
  end)
  return { text = ("%-9s %s peak %s"):format(plot.label, table.concat(bars), plot.format(peak)) }
end

local function describe_policy(policy)
  local facts = { policy.path:match "[^/]*$" }
  facts[2] = policy.hash
      and ("hash %s, loaded %s"):format(policy.hash, os.date("%m-%d %H:%M:%S", math.floor(policy.loaded_at)))
    or "not loaded"
  facts[#facts + 1] = policy.dry_run and "as a dry run" or nil
  facts[#facts + 1] = policy.workers_differ and "not the same in every worker" or nil
  return "Policy " .. table.concat(facts, ", ")
end

local function remarks(parts, width)
  local lines = {}
  local function add(style, format, ...)
    for _, text in ipairs(terminal.wrap(printable(format:format(...)), width)) do
      lines[#lines + 1] = { text = text, style = style }
    end
  end
  for _, part in ipairs(parts) do
    local pool, label = part.pool, #parts > 1 and part.server.label .. ": " or ""
    for _, finding in ipairs { pool.diagnosis, unpack(pool.diagnosis.also or {}) } do
      if finding.level ~= "ok" then
        add(finding.level, "%s[%s] %s", label, finding.cause, finding.message)
      end
    end
    if pool.override_left > 0 then
      add("warning", "%sAn override outranks the policy for another %s.", label, duration(pool.override_left))
    end
  end
  if not lines[1] then
    add("ok", "%s", parts[1].pool.diagnosis.message)
  end
  local last
  for _, part in ipairs(parts) do
    local policy = part.pool.policy
    if policy and not (last and policy.hash == last.hash and not policy.workers_differ) then
      add("faint", "%s%s", last and part.server.label .. ": " or "", describe_policy(policy))
      last = policy
    end
  end
  local window = parts[1].pool.windows[1]
  for _, other in ipairs(parts[1].pool.windows) do
    window = other.state == "open" and other.name == (parts[1].pool.policy or {}).window and other or window
  end
  if window then
    local from, to = os.date("%m-%d %H:%M", window.from), os.date("%m-%d %H:%M %Z", window.to)
    add(nil, "Window '%s' is %s: %s to %s", tostring(window.name), window.state, from, to)
  end
  return lines
end

local function guarded(text)
  return text or "(needs the token)"
end

local function place(entry)
  return ("%s%d%s"):format(entry.place, entry.worker, (entry.draining or entry.exited) and " (old)" or "")
end

local function work_list(list, key, heading)
  return {
    list = list,
    key = key,
    order = { "waiting", "busy", "throughput" },
    headings = { "BUSY", "WAITING", "OK/S", "REFUSED/S", "MEAN HOLD", heading },
    alignment = ">>>>><",
    rest = function(busy, waiting)
      return { busy, waiting, "", "", "", REST }
    end,
    row = function(entry)
      local busy, waiting, hold =
        count(entry.busy), count(entry.waiting), duration(work.time_in(entry.concurrency, entry))
      local name = entry[key] == "" and "(unnamed)" or guarded(entry[key])
      return { busy, waiting, count(entry.throughput), count(entry.refusal_rate), hold, name }
    end,
  }
end

-- Each has the list of the status that it shows, the key by which servers add up, and the order. One with a
-- `rest` has a last row for what the others lack of the pool's busy connections and waiters.
local LISTS = {
  {
    within = "locks",
    list = "blockers",
    order = { "blocked" },
    headings = { "BLOCKER", "BLOCKS", "FOR", "HOLDS", "STATE", "LATEST STATEMENT" },
    alignment = "<>><<<",
    row = function(blocker)
      local who = ("%s%s %s"):format(
        blocker.place,
        blocker.pid and ("%d"):format(blocker.pid) or "",
        blocker.application or ""
      )
      return {
        who,
        count(blocker.blocked),
        duration(blocker.blocking_for),
        work.describe_lock(blocker),
        blocker.state or "",
        blocker.statement or "",
      }
    end,
  },
  work_list("kinds", "name", "KIND"),
  work_list("keys", "key", "HOT KEY"),
  {
    list = "clients",
    key = "name",
    order = { "busy", "waiting", "acquired" },
    headings = { "CLIENT", "BUSY", "WAITING", "SERVED", "REFUSED", "MEAN HOLD" },
    alignment = "<>>>>>",
    rest = function(busy, waiting)
      return { REST, busy, waiting, "", "", "" }
    end,
    row = function(client)
      local name, refused =
        client.name == "" and "(unnamed)" or client.name, client.timeouts + client.rejected
      -- A hold is added to `hold_seconds` only when it ends.
      local ended = client.acquired - client.busy
      local hold = ended > 0 and duration(client.hold_seconds / ended) or ""
      return { name, count(client.busy), count(client.waiting), count(client.acquired), count(refused), hold }
    end,
  },
  {
    list = "decisions",
    order = { "time" },
    headings = { "DECIDED", "WORKER", "MIN-MAX", "REASON" },
    alignment = "<<><",
    row = function(decision)
      local min, max, note = decision.new_min or decision.min, decision.new_max or decision.max, ""
      local asked = decision.asked_max or decision.max
      if decision.applied == false then
        min, max = decision.min, decision.max
        note = ("(not applied: %s) "):format(decision.overridden and "overridden" or "dry run")
      elseif asked > max then
        note = ("(asked for %d) "):format(asked)
      end
      local source, reason = decision.source, decision.reason or ""
      if source and source ~= "policy" and reason:sub(1, #source) ~= source then
        note = ("%s%s: "):format(note, source)
      end
      return {
        clock(decision.time),
        place(decision),
        ("%d-%d"):format(min, max),
        note .. reason,
      }
    end,
  },
  {
    list = "actions",
    order = { "time" },
    headings = { "ACTED", "ACTION", "OUTCOME" },
    alignment = "<",
    row = function(action)
      local result = (OUTCOMES[action.state] or "") .. (action.result or "")
      return { clock(action.time), action.place .. action.summary, result }
    end,
  },
  {
    list = "statements",
    key = "sql",
    order = { "seconds" },
    headings = { "CALLS", "MEAN", "SLOWEST", "STATEMENT" },
    alignment = ">>><",
    row = function(entry)
      return {
        count(entry.calls),
        duration(entry.seconds / entry.calls),
        duration(entry.slowest),
        guarded(entry.sql),
      }
    end,
  },
  {
    list = "recent_leaks",
    order = { "time" },
    headings = { "LEAKED", "WORKER", "CLIENT", "ACTION", "ACQUIRED AT" },
    alignment = "<",
    row = function(leak)
      local where = (leak.where or ""):gsub("^.+(/[^/]*/[^/]*)$", "…%1")
      return { clock(leak.time), place(leak), leak.client or "", leak.action, where }
    end,
  },
  {
    list = "connections",
    order = { "held_for" },
    headings = { "WORKER", "ID", "STATE", "HELD", "CLIENT", "STATEMENT" },
    alignment = "<><><<",
    row = function(entry)
      local state, statement =
        entry.running and "running" or entry.leaked and "leaked" or entry.state,
        entry.running and guarded(entry.statement)
      local held, client = duration(entry.held_for), entry.client or ""
      return { place(entry), count(entry.id), state, held, client, statement or entry.statement or "" }
    end,
  },
}

local function append(lines, more)
  for _, line in ipairs(more) do
    lines[#lines + 1] = line
  end
end

local function choose_rows(list, entries, parts, most)
  local function rest(field)
    local left = 0
    for _, part in ipairs(parts) do
      left = left + part.pool[field]
    end
    for _, entry in ipairs(entries) do
      left = left - entry[field]
    end
    return math.max(left, 0)
  end
  totals.top(entries, most, unpack(list.order))
  if not list.rest or rest "busy" + rest "waiting" == 0 then
    return tables.map(entries, list.row)
  end
  entries[most] = nil
  local rows = tables.map(entries, list.row)
  rows[#rows + 1] = list.rest(count(rest "busy"), count(rest "waiting"))
  return rows
end

-- The lists share the room that is left, and what a short one does not need goes to the next.
local function add_lists(lines, parts, height)
  local filled = {}
  for _, list in ipairs(LISTS) do
    local entries = merged(parts, list)
    filled[#filled + 1] = entries[1] and { list = list, entries = entries } or nil
  end
  for index, one in ipairs(filled) do
    local room = height - #lines
    local rows = math.min(room - 2, math.max(2, math.floor(room / (#filled - index + 1)) - 2))
    if rows > 0 then
      lines[#lines + 1] = { text = "" }
      append(
        lines,
        tabulate(one.list.headings, one.list.alignment, choose_rows(one.list, one.entries, parts, rows))
      )
    end
  end
end

---@param servers cistern.top.Server[]
---@return string[] the names of their pools
function screen.pools(servers)
  return tables.keys(parts_by_name(servers))
end

---What is wrong with the servers themselves.
---@param servers cistern.top.Server[]
---@return cistern.Line[]
function screen.troubles(servers)
  local lines = {}
  for _, server in ipairs(servers) do
    local found = { server.problem and "no contact: " .. server.problem }
    local status = server.status or { workers = {} }
    found[#found + 1] = status.partial
        and "this is one worker alone; add lua_shared_dict cistern 4m (in stream, cistern_stream)"
      or nil
    for _, worker in ipairs(status.workers) do
      found[#found + 1] = worker.state == "stalled" and ("worker %d does not answer"):format(worker.pid)
        or nil
    end
    for _, trouble in ipairs(found) do
      lines[#lines + 1] = { text = printable(server.label .. ": " .. trouble), style = "critical" }
    end
  end
  return lines
end

---Adds the view of one pool to `lines`, up to `height` in all.
---@param lines cistern.Line[]
---@param servers cistern.top.Server[]
---@param name string
---@param width integer
---@param height integer
---@param is_page? boolean it is printed, so its sentences can be of any length
function screen.add_pool(lines, servers, name, width, height, is_page)
  local parts = parts_by_name(servers)[name]
  lines[#lines + 1] = { text = "Pool " .. printable(name), style = "heading" }
  if not parts then
    lines[#lines + 1] = { text = "No server that answers has this pool.", style = "warning" }
    return
  end
  append(lines, remarks(parts, is_page and math.huge or width))
  append(lines, overview(parts))
  for _, plot in ipairs(PLOTS) do
    lines[#lines + 1] = sparkline(plot, parts, math.max(10, width - 23))
  end
  add_lists(lines, parts, height)
end

---@param line cistern.Line
---@param width integer
---@param colored boolean
---@return string
function screen.render(line, width, colored)
  local words = terminal.cut(line.text:gsub(" +$", ""), width)
  return colored and line.style and ("\27[%sm%s\27[0m"):format(STYLES[line.style], words) or words
end

return screen
