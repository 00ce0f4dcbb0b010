-- What in one process kept a kind's callers from a connection: its state, a rule, a key, its connects or its size.

local tables = require "cistern.base.tables"

local limits = {}

local FULL = 0.85 -- of a limit, on average over a second
local SLOW_WORK = 0.025 -- a hold from which fair sharing leaves room for others

---A cause, with figures that are means over its seconds, texts, and sets of names.
---@class cistern.review.Finding
---@field cause string a key of review/evidence.lua's table
---@field subject? string the kind or rule that it is about
---@field facts table<string, number|string|table<string, true>>

---One process in one second.
---@class cistern.review.Scene
---@field process cistern.review.Process
---@field second cistern.recording.Second
---@field rules table<string, cistern.review.Rule>

local function reaches(holder, limit)
  return holder.busy_seconds >= FULL * limit or holder.waiting > 0 and holder.busy >= limit
end

---@param second cistern.recording.Second
---@param field string
---@return number sum over its kinds
function limits.total(second, field)
  local sum = 0
  for _, kind in pairs(second.kinds) do
    sum = sum + kind[field]
  end
  return sum
end

---The causes that leave no doubt, and hit every kind.
---@param scene cistern.review.Scene
---@return cistern.review.Finding?
function limits.state(scene)
  local second, process = scene.second, scene.process
  local function has_just(time) -- a second's flags are those of its end
    return time and math.floor(time) == second.time
  end
  local is_known_down = second.down > 0 or has_just(process.came_up)
  local is_down = is_known_down or second.connect_errors > 0 and second.open == 0
  if second.late > 0 then
    return { cause = "frozen", facts = {} }
  elseif second.paused > 0 or has_just(process.resumed) then
    return { cause = "pause", facts = { down = is_down and 1 or 0 } }
  elseif is_down then
    return { cause = "down", facts = { failure = is_known_down and process.down_cause or nil } }
  end
end

local function has_room(second)
  return limits.total(second, "busy_seconds") < FULL * second.max
end

local function is_range(name)
  return name:find "^%(address %d+%)$"
end

-- Whether the pool's callers that one limit holds back can be most of this kind's, while it has room for others.
local function is_held_back(second, kind, count)
  return kind.waiting > 0 and count >= kind.waiting / 2 and has_room(second)
end

-- The rules that may apply to a kind, and what its callers hold together with those that they are counted with.
-- A client under a range has that rule's name. For a statement or a place, a range is only a candidate.
local function rules_for(scene, name)
  local process, rules = scene.process, scene.rules
  if rules[name] then
    return { rules[name] }, scene.second.kinds[name], true
  end
  local candidates, group = {}, { busy = 0, busy_seconds = 0, waiting = 1 }
  local has_name = process.clients[name] or process.named[name]
  for _, rule in ipairs(process.named[name] and name ~= "(address)" and tables.values(rules) or {}) do
    candidates[#candidates + 1] = is_range(rule.name) and rule or nil
  end
  local is_certain = not candidates[1]
  candidates[#candidates + 1] = rules["*"]
  if process.clients[name] and is_certain then
    return candidates, scene.second.kinds[name], true
  end
  for other, kind in pairs(scene.second.kinds) do
    if not rules[other] and not (process.clients[other] or process.named[other]) == not has_name then
      group.busy, group.busy_seconds = group.busy + kind.busy, group.busy_seconds + kind.busy_seconds
    end
  end
  return candidates, group, is_certain
end

local function rule_finding(cause, rule, name, kind, is_certain)
  local facts = { cap = rule.max, kinds = { [name] = true }, guessed = is_certain and 0 or 1 }
  facts.owner = rule.is_policy and "policy" or nil
  facts.demand = kind.released > 0 and kind.arrivals * kind.hold_seconds / kind.released or nil
  return { cause = cause, subject = rule.name, facts = facts }
end

---@param scene cistern.review.Scene
---@param name string of a kind that suffers
---@return cistern.review.Finding?
function limits.rule(scene, name)
  local kind, second = scene.second.kinds[name], scene.second
  local candidates, group, is_certain = rules_for(scene, name)
  local was_turned_away = kind.rejected > 0 and kind.waiting + kind.timeouts == 0 and has_room(second)
  for _, rule in ipairs(candidates) do
    if rule.deny and kind.rejected > 0 and (is_certain or was_turned_away) then
      return rule_finding("deny", rule, name, kind, is_certain)
    end
  end
  for _, rule in ipairs(candidates) do
    local binds = rule.max and rule.max < second.max and group.busy <= rule.max
    if binds and (reaches(group, rule.max) or was_turned_away and group.busy_seconds > 0) then
      return rule_finding("cap", rule, name, kind, is_certain)
    end
  end
  -- The kind's other callers, under no rule, may hold any number.
  local tightest
  for _, rule in ipairs(not is_certain and candidates or {}) do
    tightest = rule.max and rule.max < (tightest and tightest.max or second.max) and rule or tightest
  end
  if tightest and is_held_back(second, kind, second.waiting_at_cap) then
    local finding = rule_finding("cap", tightest, name, kind, false)
    finding.facts.demand = nil
    return finding
  end
end

---@param scene cistern.review.Scene
---@param name string of a kind that suffers
---@return cistern.review.Finding?
function limits.keys(scene, name)
  local kind, second = scene.second.kinds[name], scene.second
  local most = scene.process:option("max_per_key", second.overridden > 0)
  local is_hot = kind.hot > 0 and kind.hot >= kind.arrivals / 10
  -- The keys' own connections must be nearly all taken, while the pool has others.
  local is_bound = is_hot and reaches(kind, most) and kind.busy_seconds >= most * kind.hot_keys / 2
  if is_bound and has_room(second) then
    local facts = { hot = kind.hot / kind.arrivals, keys = kind.hot_keys, per_key = most }
    return { cause = "hot_keys", subject = name, facts = facts }
  elseif (kind.keyed > 0 or kind.arrivals == 0) and is_held_back(second, kind, second.waiting_for_key) then
    return { cause = "hot_keys", subject = name, facts = { per_key = most } }
  end
end

---@param scene cistern.review.Scene
---@return cistern.review.Finding?
function limits.connects(scene)
  local second, longest = scene.second, 0
  for _, kind in pairs(second.kinds) do
    longest = math.max(longest, kind.longest_wait)
  end
  local facts = { open = second.open_seconds, max = second.max }
  facts.connect = second.opened > 0 and second.connect_seconds / second.opened or nil
  local is_short = second.open_seconds < FULL * second.max
  local is_growing = second.waiting > 0 and second.busy >= second.open and second.open < second.max
  local took_long = longest > 0 and second.connect_seconds >= longest / 2
  if second.connect_errors > 0 and second.open < second.max then
    return { cause = "connect_errors", facts = facts }
  elseif is_short and (took_long or is_growing and second.opened == 0) then
    return { cause = "connects", facts = facts }
  end
end

---@param scene cistern.review.Scene
---@param name string of a kind that suffers
---@return cistern.review.Finding?
function limits.reserve(scene, name)
  local second, unused, owners = scene.second, 0, {}
  for owner, rule in pairs(scene.rules) do
    local idle = rule.reserve - (second.kinds[owner] and second.kinds[owner].busy_seconds or 0)
    if owner ~= name and idle >= 0.5 then
      unused, owners[owner] = unused + idle, true
    end
  end
  local busy = limits.total(second, "busy_seconds")
  local demand = 0
  for _, kind in pairs(second.kinds) do
    demand = demand + (kind.released > 0 and kind.arrivals * kind.hold_seconds / kind.released or math.huge)
  end
  if unused > 0 and busy >= FULL * (second.max - unused) and demand <= second.max then
    return { cause = "reserve", facts = { unused = unused, max = second.max, owners = owners } }
  end
end

---Whether the pool was full, for all the second or for a burst in it, or as full as reserves and fair sharing let it be.
---@param scene cistern.review.Scene
---@return boolean
function limits.is_crowded(scene)
  local second = scene.second
  local usable, busy, longest, kinds, has_slow = second.max, 0, 0, 0, false
  for owner, rule in pairs(scene.rules) do
    usable = usable - math.max(rule.reserve - (second.kinds[owner] and second.kinds[owner].busy or 0), 0)
  end
  for _, kind in pairs(second.kinds) do
    busy, longest, kinds = busy + kind.busy_seconds, math.max(longest, kind.longest_wait), kinds + 1
    has_slow = has_slow or kind.busy_seconds >= math.max(SLOW_WORK * kind.released, second.max / 5)
  end
  local had_burst = second.open >= second.max and second.waiting == 0 and busy >= longest * usable / 2
  return reaches({ busy = second.busy, busy_seconds = busy, waiting = second.waiting }, usable)
    or had_burst and longest > 0
    or kinds > 1 and has_slow
end

---Who set the max that is in force.
---@param scene cistern.review.Scene
---@param since number when the trouble began
---@return "budget"|"limit"|"override"|"policy"|"configuration" source
---@return number uncut what the max would otherwise be
function limits.source_of_max(scene, since)
  local process, second = scene.process, scene.second
  local asked, source = process:option("max", second.overridden > 0)
  if second.max < asked and process.configured["budget.total"] and second.max >= second.fleet_share - 2 then
    return "budget", asked
  elseif second.max < asked and second.overridden > 0 then
    source = "override" -- which was given before the period
  elseif second.max >= process:option "limit" then
    return "limit", second.max
  end
  local is_configured = source == "configuration"
  local uncut = process:uncut_max(since, is_configured)
  return source, is_configured and uncut <= asked and second.max or uncut
end

return limits
