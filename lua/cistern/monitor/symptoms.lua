-- What only one process can tell of its pool: what holds its callers up, and how its latest statements fared.
-- Sums over the workers would hide a full pool behind an idle one, so each gives counts that add up.
local symptoms = {}

---@alias cistern.Obstacle "pause"|"key"|"rule"|"reserve"|"room"|"connect"|"budget"|"limit"|"max"|"bursts"|"cleared"

-- The latest statements are those of the last second, or of as many more as it takes to have enough.
local ENOUGH_STATEMENTS, LONGEST_LOOK_BACK = 20, 20

-- For a caller that no cap or key holds back.
local function obstacle(stats)
  local is_cut = stats.asked_max > stats.max
  if stats.paused then
    return "pause"
  elseif stats.reserved > 0 and stats.busy < stats.max and stats.busy + stats.reserved >= stats.max then
    return "reserve"
  elseif stats.room > 0 and stats.idle > 0 then
    return "room"
  elseif stats.busy < stats.max then
    return "connect"
  elseif is_cut and stats.fleet and stats.fleet.share <= stats.limit then
    return "budget"
  end
  return (is_cut or stats.max >= stats.limit) and "limit" or "max"
end

---The obstacle that has most callers.
---@param counts table<cistern.Obstacle, number>
---@return cistern.Obstacle?
function symptoms.worst(counts)
  local worst
  for name, count in pairs(counts) do
    local most = worst and counts[worst] or 0
    worst = (count > most or worst and count == most and name < worst) and name or worst
  end
  return worst
end

---@param stats table
---@return table<cistern.Obstacle, integer>
function symptoms.waiting_for(stats)
  local rest = stats.waiting - stats.waiting_at_cap - stats.waiting_for_key
  local counts = { rule = stats.waiting_at_cap, key = stats.waiting_for_key }
  counts[obstacle(stats)] = rest > 0 and rest or nil
  return counts
end

---The refusals a second of clients that broke their rules, and the client that had most.
---@param before table the statistics at an interval's start
---@param after table
---@param interval number
---@return { rate: number, client: string }?
function symptoms.refused_by_rules(before, after, interval)
  local sum, most, worst = 0, 0, nil
  for name, now in pairs(after.clients) do
    local was = before.clients[name] or { timeouts = 0, rejected = 0, violations = 0 }
    local refused = now.timeouts + now.rejected - was.timeouts - was.rejected
    local count = math.min(refused, now.violations - was.violations)
    sum, most, worst = sum + count, math.max(most, count), count > most and name or worst
  end
  return worst and { rate = sum / interval, client = worst }
end

local function unexplained_refusals(recent)
  local by_rules = recent.by_rules and recent.by_rules.rate or 0
  return math.max(recent.rates.timeout_rate + recent.rates.rejection_rate - by_rules, 0)
end

---Whether an interval with refusals ended with no queue. More in the next one show that this was no recovery.
---@param stats table
---@param recent table that interval's
---@return boolean
function symptoms.is_lull(stats, recent)
  local is_serving = not (stats.down or stats.paused)
  return is_serving and unexplained_refusals(recent) > 0 and (recent.follows_lull or stats.waiting == 0)
end

---The last second's refusals. Those that no rule explains are put down to what stops callers now.
---@param stats table
---@param recent table
---@return table<cistern.Obstacle, number>
function symptoms.refused_for(stats, recent)
  local cause = symptoms.worst(symptoms.waiting_for(stats)) or obstacle(stats)
  if cause == "connect" and stats.waiting == 0 and stats.idle > 0 then
    -- A pool that has no queue is full for moments at a time.
    local is_hard_pressed = stats.busy > stats.max / 2 and recent.rates.busy > stats.max / 2
    cause = is_hard_pressed and obstacle(setmetatable({ busy = stats.max }, { __index = stats }))
      or recent.follows_lull and "bursts"
      or "cleared"
  end
  local counts = { rule = recent.by_rules and recent.by_rules.rate or 0 }
  counts[cause] = (counts[cause] or 0) + unexplained_refusals(recent)
  return counts
end

---Notes the counts as an interval ends.
---@param marks table[] the latest first
---@param stats table
---@param now number
function symptoms.mark(marks, stats, now)
  marks[1] = marks[1] or { at = now, queries = 0, errors = 0 }
  table.insert(marks, 1, { at = now, queries = stats.queries, errors = stats.errors })
  while #marks > 2 and now - marks[#marks].at > LONGEST_LOOK_BACK do
    marks[#marks] = nil
  end
end

---@param marks table[]
---@param stats table
---@return { statements: integer, failed: integer, code?: string }
function symptoms.lately(marks, stats)
  local since = 2
  while since < #marks and stats.queries - marks[since].queries < ENOUGH_STATEMENTS do
    since = since + 1
  end
  local failed = stats.errors - marks[since].errors
  -- One that could not be sent has failed too.
  local statements = math.max(stats.queries - marks[since].queries, failed)
  return { statements = statements, failed = failed, code = failed > 0 and stats.last_failure or nil }
end

return symptoms
