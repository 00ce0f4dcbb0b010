-- Runs a script in the situations that any night may bring, outside the windows of its calendars and in each.
local figures = require "cistern.check.figures"
local tables = require "cistern.base.tables"

local situations = {}

situations.SECONDS = 60 -- of each
situations.FEW = 200 -- windows, up to which even those that only hold settings get a closer look

local MOST_LISTED = 10 -- windows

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

situations.IDLE, situations.SATURATED, situations.figures_of = IDLE, SATURATED, figures_of

---@class cistern.check.Result
---@field name string
---@field situation string
---@field ok boolean
---@field pool cistern.TestPool as it was left
---@field largest integer its `max`
---@field grew boolean where that cannot help
---@field window? string
---@field warmed? integer the connections that were open before that window

-- Runs a fresh copy of the policy in one situation, at the clock's time.
local function run_one(subject, situation, clock, window)
  local time, seconds = clock.value, clock.lasts
  local trial, next_figures = subject:open(time), figures_of(situation, subject)
  local pool, name = trial.pool, window and ("%s, %s"):format(window, situation.name) or situation.name
  local result, first =
    { name = name, situation = situation.name, window = window, pool = pool, largest = 0 }, nil
  -- A script grows the most when it is run often, which matters only in a pool that is saturated.
  pool.interval = math.min(situation == SATURATED and 1 or 4, seconds / 8)
  local steps = math.floor(math.min(situations.SECONDS / pool.interval, seconds / pool.interval - 1))
  result.ok = trial:run(name, { window and clock }, steps, function()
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

-- The connections that an idle pool has open in the last moment before a window.
local function warmed_for(subject, window)
  local lead = math.min(situations.SECONDS, window.from - window.warm_from)
  local trial = subject:open(window.from - lead)
  local pool, name = trial.pool, "warming up for " .. window.name
  local steps = math.max(math.floor(lead), 8)
  pool.interval = lead / (steps + 0.125)
  local ok =
    trial:run(name, { { part = "clock", value = pool.time, lasts = lead } }, steps, figures_of(IDLE, subject))
  trial:close()
  return ok and pool.min or nil
end

---Each situation outside the windows.
---@param subject cistern.check.Subject
---@param clock cistern.check.Fact
---@return cistern.check.Result[]
function situations.run(subject, clock)
  return tables.map({ IDLE, SATURATED, JAMMED, STALLED, FAILING }, function(situation)
    subject:allow(0.2)
    return run_one(subject, situation, clock)
  end)
end

local function sooner(a, b)
  return a.from < b.from or a.from == b.from and a.window < b.window
end

-- The windows that are listed, in the order of time.
local function soonest(firsts)
  local sorted, listed = tables.copy(firsts), {}
  table.sort(sorted, sooner)
  for index = 1, math.min(#sorted, MOST_LISTED) do
    listed[index] = sorted[index]
  end
  return listed
end

local function run_window(subject, window, clock)
  local idle = run_one(subject, IDLE, clock, window.name)
  local full = run_one(subject, SATURATED, clock, window.name)
  full.warmed = window.warm_from < window.from and warmed_for(subject, window) or nil
  return { idle, full }
end

local function add_troubles(results, subject, window, clock)
  local idle = results[1]
  for _, situation in ipairs { JAMMED, STALLED, FAILING } do
    local result = run_one(subject, situation, clock, window.name)
    result.grew = result.grew and result.pool.max > idle.pool.max -- another window may be warming up
    results[#results + 1] = result
  end
end

---@class cistern.check.WindowTrials
---@field results cistern.check.Result[] of the next windows, and any others that show something
---@field turns cistern.check.Fact[] of the windows that do not win as they next open
---@field untried integer how many that needed a trial there was no time for

-- A fixed window that wins as it opens is left to the tour. Returns the results and the turn of each of the others.
local function run_turns(subject, agenda, trials)
  local tried, turn_of = {}, {}
  for _, window in ipairs(agenda.firsts) do
    local is_fixed = window.nature == "fixed"
    if not subject:can_go_on() then
      trials.untried = trials.untried + (is_fixed and 0 or 1)
    elseif not is_fixed or #agenda.firsts <= situations.FEW then
      local clock = agenda:turn(window)
      local is_put_off = clock and clock.value ~= window.from
      trials.turns[#trials.turns + 1] = is_put_off and clock or nil
      if is_put_off or clock and not is_fixed then
        tried[window], turn_of[window] = run_window(subject, window, clock), clock
      end
    end
  end
  return tried, turn_of
end

---Runs it idle and saturated in each window, and in trouble in those that have a policy. They are taken in the script's
---order, so that the hour does not decide which there is time for.
---@param subject cistern.check.Subject
---@param agenda cistern.check.Agenda
---@return cistern.check.WindowTrials
function situations.run_windows(subject, agenda)
  local trials, shown = { results = {}, turns = {}, untried = 0 }, {}
  subject:allow(4)
  local tried, turn_of = run_turns(subject, agenda, trials)

  subject:allow(0.5)
  for _, window in ipairs(soonest(agenda.firsts)) do
    if not tried[window] and subject:can_go_on() then
      local opening = { part = "clock", value = window.from, lasts = window.to - window.from }
      tried[window] = run_window(subject, window, opening)
    end
    for _, result in ipairs(tried[window] or {}) do
      trials.results[#trials.results + 1], shown[result] = result, true
    end
  end

  subject:allow(1.5)
  for _, window in ipairs(agenda.firsts) do
    local results = tried[window] or {}
    if turn_of[window] and results[1].ok and window.nature == "use" and subject:can_go_on() then
      add_troubles(results, subject, window, turn_of[window])
    end
    for _, result in ipairs(results) do
      local is_news = not shown[result] and (result.grew or not result.ok or situations.is_cold(result))
      trials.results[#trials.results + 1] = is_news and result or nil
    end
  end
  return trials
end

---Whether a warm-up leaves too much to open in the rush. A pool triples in about one connect time.
---@param result cistern.check.Result
---@return boolean
function situations.is_cold(result)
  return result.ok and result.warmed ~= nil and result.warmed * 3 < result.largest
end

return situations
