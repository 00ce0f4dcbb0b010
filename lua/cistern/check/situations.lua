-- Runs a script in the situations that any night may bring, and in each window of its calendars.
local dates = require "cistern.base.dates"
local figures = require "cistern.check.figures"
local tables = require "cistern.base.tables"

local situations = {}

situations.SECONDS = 60 -- of each

local MOMENT = 0.125 -- seconds between the runs of a visit
local MOST_SKIPS = 20 -- over windows, in the search for a time with none

local FULL = { utilization = 1, waiting = 200, server = 1000, wait_p50 = 0.5, wait_p99 = 2, oldest_wait = 2 }
local NO_ANSWERS = tables.merge(FULL, { hold_mean = 0, timeouts = 50 })
local DOWN = { down = true, connect_errors = 2, errors = 50, utilization = 0, total = 0, idle = 0 }

local READ, WRITE = figures.STATEMENT, "update stock set n = n - ? where id = ?"

-- Each of these gives the kinds, keys and lock waits of a full pool of that size.
local function reading(max)
  return { kinds = { [READ] = { busy = max, waiting = 200, wait_p99 = 2 } }, locks = {} }
end

local function behind_a_hot_row(max)
  local writes = { busy = max, waiting = 200, hold_mean = 0.01 * max, wait_p99 = 2, rejected = 50 }
  local blocker =
    { blocked = max, ours = true, lock = "transactionid", relation = "stock", state = "active", age = 0.01 }
  return {
    hold_mean = writes.hold_mean,
    rejected = writes.rejected,
    kinds = { [WRITE] = writes, [READ] = { throughput = 10 } },
    keys = { { key = "item 42", busy = math.min(max, 2), waiting = 100, refused = 25 } },
    locks = { blockers = { blocker } },
  }
end

-- Of another role's session, the server may tell no more than this.
local function behind_a_table_lock(max)
  local reads = { busy = max, waiting = 200, hold_mean = 0, timeouts = 50 }
  return { kinds = { [READ] = reads }, locks = { longest = 30, blockers = { { blocked = max } } } }
end

local function with_no_server()
  return { kinds = { [READ] = { waiting = 200, timeouts = 50 } } }
end

-- Only the first has no `server`, like a pool that has not yet connected.
local IDLE = { name = "idle", figures = {} }
local SATURATED = { name = "saturated", figures = FULL, work = reading }
local JAMMED = { name = "jammed", figures = FULL, work = behind_a_hot_row }
local STALLED = { name = "stalled", harmful = true, figures = NO_ANSWERS, work = behind_a_table_lock }
local FAILING =
  { name = "failing", harmful = true, figures = tables.merge(NO_ANSWERS, DOWN), work = with_no_server }

local function figures_of(situation, subject)
  return function(pool)
    local s = tables.merge(situation.figures, situation.work and situation.work(pool.max) or {})
    if pool.configured.budget then
      s.fleet = figures.fleet({}, pool, subject.processes)
    end
    s.arrival_rate = s.waiting and pool.limit / 0.01 * 2
    if pool.configured.workers then
      local load = tables.pick(s, { "utilization", "oldest_wait", "wait_p99" })
      s.workers = figures.workers(tables.merge(load, { queued = s.waiting }), pool)
    end
    return s
  end
end

---@class cistern.check.Result
---@field name string
---@field situation string
---@field ok boolean
---@field pool cistern.TestPool as it was left
---@field largest integer its `max`
---@field grew boolean where that cannot help
---@field window? string
---@field warmed? integer the connections that were open before that window

-- Runs a fresh copy of the policy in one situation, for at most `seconds` from `time`.
local function run_one(subject, name, situation, time, seconds)
  local trial, next_figures = subject:open(time), figures_of(situation, subject)
  local pool, scene =
    trial.pool, { seconds < math.huge and { part = "clock", value = time, lasts = seconds } or nil }
  local result, first = { name = name, situation = situation.name, pool = pool, largest = 0 }, nil
  -- A script grows the most when it is run often, which matters only in a pool that is saturated.
  pool.interval = math.min(situation == SATURATED and 1 or 4, seconds / 8)
  local steps = math.floor(math.min(situations.SECONDS / pool.interval, seconds / pool.interval - 1))
  result.ok = trial:run(name, scene, steps, function()
    if pool.time > time then
      first, result.largest = first or pool.max, math.max(result.largest, pool.max)
    end
    return next_figures(pool)
  end)
  trial:close()
  result.largest = math.max(result.largest, pool.max)
  result.grew = result.ok
    and situation.harmful
    and pool.max > math.max(first or pool.max, pool.configured.max)
  return result
end

-- Another window may win where the two overlap, so this is the first moment that `window` has to itself.
local function trial_start(window, windows)
  local time = window.from
  for _, other in ipairs(windows) do
    if other ~= window and other.from <= time and time < other.to then
      time = other.to
    end
  end
  return time < window.to and time or window.from
end

-- The connections that an idle pool has open in the last moment before a window.
local function warmed_for(subject, window)
  local lead = math.min(1, (window.from - window.warm_from) / 8)
  local result = run_one(subject, "warming up for " .. window.name, IDLE, window.from - lead, lead)
  return result.ok and result.pool.min or nil
end

-- The first minute from `now` on that no window touches, and how long that holds; or `now`, if windows fill the time.
local function between_windows(subject, now)
  local trial, time = subject:open(now), now
  subject:allow(0.2)
  trial.pool.interval = MOMENT
  trial:run("idle", {}, 1, figures_of(IDLE, subject)) -- a script may make its calendar as it first runs
  for _ = 1, MOST_SKIPS do
    local clear_from, clear_for = time, 366 * dates.DAY
    for _, window in ipairs(trial.script and trial.script:windows(time) or {}) do
      if window.warm_from <= clear_from + situations.SECONDS then
        clear_from = math.max(clear_from, window.cool_until)
      end
      clear_for = math.min(clear_for, window.warm_from - time)
    end
    if clear_from == time then
      trial:close()
      return time, time > now and clear_for or math.huge
    end
    time = clear_from
  end
  trial:close()
  return now, math.huge
end

-- Of a window's trials in trouble, only those that show something are listed.
local function add_troubles(results, subject, window, start, idle)
  for _, situation in ipairs { JAMMED, STALLED, FAILING } do
    local name = ("%s, %s"):format(window.name, situation.name)
    local result = run_one(subject, name, situation, start, window.to - start)
    result.window = window.name
    result.grew = result.grew and result.pool.max > idle.pool.max -- another window may be warming up
    results[#results + 1] = (result.grew or not result.ok) and result or nil
  end
end

---Each situation outside the windows, and then in the next windows that there is time for.
---@param subject cistern.check.Subject
---@param now number
---@param windows table[] as pool:windows() lists them
---@return cistern.check.Result[]
function situations.run(subject, now, windows)
  local results, seen, tried = {}, {}, {}
  local time, seconds = between_windows(subject, now)
  for _, situation in ipairs { IDLE, SATURATED, JAMMED, STALLED, FAILING } do
    subject:allow(0.2)
    results[#results + 1] = run_one(subject, situation.name, situation, time, seconds)
  end
  subject:allow(0.5)
  for _, window in ipairs(windows) do
    -- Windows may share a name.
    local key = ("%s %s %s"):format(window.name, tostring(window.min), tostring(window.max))
    local start = trial_start(window, windows)
    for _, situation in ipairs(not seen[key] and subject:can_go_on() and { IDLE, SATURATED } or {}) do
      local name = ("%s, %s"):format(window.name, situation.name)
      local result = run_one(subject, name, situation, start, window.to - start)
      result.window = window.name
      if situation == IDLE then
        tried[#tried + 1] = { window = window, start = start, idle = result }
      elseif window.warm_from < window.from then
        result.warmed = warmed_for(subject, window)
      end
      results[#results + 1] = result
    end
    seen[key] = true
  end
  subject:allow(0.5)
  for _, one in ipairs(tried) do
    if one.idle.ok and subject:can_go_on() then
      add_troubles(results, subject, one.window, one.start, one.idle)
    end
  end
  return results
end

-- ---- Every window ----

local function list_occurrences(trial)
  local occurrences, first = {}, 1 ---@type table[], integer?
  while first do
    local lines = trial:ask("occurrences", first)
    first = nil
    for _, words in ipairs(lines) do
      local n = tables.map(words, tonumber)
      if words[1] == "more" then
        first = n[2]
      else
        occurrences[#occurrences + 1] =
          { window = n[1], warm_from = n[2], from = n[3], to = n[4], cool_until = n[5], name = words[6] }
      end
    end
  end
  return occurrences
end

local FEW = 200 -- windows, up to which each is visited twice, and both idle and saturated

local function sooner(a, b)
  return a.from < b.from or a.from == b.from and a.name < b.name
end

-- Where a window ends, one that it covered has its turn. Among many, other ends are left out.
local function list_visits(occurrences, now, are_few)
  local visits, covered_until = {}, 0
  table.sort(occurrences, sooner)
  local function add(time, name, lasts, window)
    visits[#visits + 1] = { from = math.max(time, now), name = name, lasts = lasts, window = window }
  end
  for index, o in ipairs(occurrences) do
    if o.warm_from < o.from and now < o.from then
      add(o.from - 1, "warming up for " .. o.name, 1)
    end
    add(o.from, o.name, o.to - math.max(o.from, now), o.window)
    local following = occurrences[index + 1]
    if are_few or not following or following.from < o.to or covered_until > o.to or o.cool_until > o.to then
      add(o.to, "after " .. o.name, math.max(o.cool_until - o.to, 1))
    end
    covered_until = math.max(covered_until, o.to)
  end
  table.sort(visits, sooner)
  return visits
end

---Takes one copy of the script through the warm-up, the start and the end of each window to come.
---@param subject cistern.check.Subject
---@param now number
---@return { count: integer, visited: integer, starts: cistern.check.Fact[] }
function situations.visit_windows(subject, now)
  local trial, tour = subject:open(now), { count = 0, visited = 0, starts = {} }
  subject:allow(4)
  trial.pool.interval = MOMENT
  trial:run("idle", {}, 1, figures_of(IDLE, subject)) -- a script may make its calendar as it first runs
  local all, firsts, seen = list_occurrences(trial), {}, {}
  for _, occurrence in ipairs(all) do
    firsts[#firsts + 1], seen[occurrence.window] = not seen[occurrence.window] and occurrence or nil, true
  end
  tour.count = #firsts
  local are_few = #firsts <= FEW
  for _, visit in ipairs(list_visits(are_few and all or firsts, now, are_few)) do
    if not subject:can_go_on() then
      break
    end
    local start = { part = "clock", value = visit.from, lasts = visit.lasts }
    trial.pool.time = math.max(trial.pool.time, visit.from - MOMENT)
    for _, situation in ipairs(are_few and { IDLE, SATURATED } or { visit.window and SATURATED or IDLE }) do
      trial:run(("%s, %s"):format(visit.name, situation.name), { start }, 1, figures_of(situation, subject))
    end
    if seen[visit.window] then
      tour.visited, tour.starts[#tour.starts + 1], seen[visit.window] = tour.visited + 1, start, nil
    end
  end
  trial:close()
  return tour
end

return situations
