-- Finds the sessions that break the guard's rules. It reads nothing and changes nothing.

---@class cistern.GuardSession
---@field pid integer
---@field address string
---@field user string
---@field application string
---@field database string
---@field state string as pg_stat_activity has it
---@field state_for number seconds in that state
---@field age number
---@field in_range table<integer, boolean> by the position of each rule whose address holds the session's
---@field started string with `changed`, tells it from a later session or state under the same pid
---@field changed string

---@class cistern.GuardFinding
---@field session cistern.GuardSession
---@field rule cistern.GuardRule
---@field broke string the rule's key
---@field reason string

local function matches(rule, position, session)
  for _, field in ipairs { "user", "application", "database" } do
    if rule[field] and not session[field]:find(rule[field]) then
      return false
    end
  end
  return not rule.address or session.in_range[position]
end

local function rule_for(rules, session)
  -- A session is listed before its names are, and from PostgreSQL 18 even while it authenticates.
  if session.state == "starting" or session.state == "" then
    return nil
  end
  for position, rule in ipairs(rules) do
    if matches(rule, position, session) then
      return rule
    end
  end
end

-- What is lost by ending a session: nothing, a transaction, or a running statement.
local function cost(session)
  return session.state == "idle" and 0 or session.state:find "^idle in transaction" and 1 or 2
end

local function more_expendable(a, b)
  if cost(a) ~= cost(b) then
    return cost(a) < cost(b)
  elseif cost(a) == 2 and a.age ~= b.age then
    return a.age < b.age
  elseif a.state_for ~= b.state_for then
    return a.state_for > b.state_for
  end
  return a.pid < b.pid
end

local function own_fault(rule, session)
  if rule.deny then
    return "deny", "not allowed"
  end
  local key = ({ [0] = "max_idle", "max_idle_in_transaction" })[cost(session)]
  if key and rule[key] and session.state_for > rule[key] then
    return key, ("%s for %.1f s, and %s is %g s"):format(session.state, session.state_for, key, rule[key])
  end
end

---@param rules cistern.GuardRules
---@param sessions cistern.GuardSession[] sorted in place, the most expendable first
---@param excess integer how many connections the server has above its warning level
---@return cistern.GuardFinding[]
return function(rules, sessions, excess)
  table.sort(sessions, more_expendable)
  local findings, found, rule_of, groups = {}, {}, {}, {}
  local function find(session, broke, reason)
    local rule = rule_of[session]
    findings[#findings + 1] = { session = session, rule = rule, broke = broke, reason = reason }
    found[session] = true
    excess = excess - (rule.on_violation == "terminate" and 1 or 0)
  end

  -- From the least expendable, so that those are the ones that fit under a max.
  for index = #sessions, 1, -1 do
    local session = sessions[index]
    local rule = rule_for(rules, session) or {}
    local broke, reason = own_fault(rule, session)
    rule_of[session] = rule
    if broke then
      find(session, broke, reason)
    elseif rule.max then
      groups[rule] = groups[rule] or {}
      local counts, key = groups[rule], rule.per and session[rule.per] or ""
      counts[key] = (counts[key] or 0) + 1
      if counts[key] > rule.max then
        find(session, "max", ("more connections than the max of %d"):format(rule.max))
      end
    end
  end

  -- One that is only reported frees nothing, so it must not stand in for one that may be ended.
  local reported = 0
  for _, session in ipairs(sessions) do
    local rule = rule_of[session]
    local ends = rule.on_violation == "terminate"
    local is_stale = cost(session) < 2 and session.state_for > (rule.reclaim_after or math.huge)
    if is_stale and not found[session] and excess > (ends and 0 or reported) then
      reported = reported + (ends and 0 or 1)
      find(
        session,
        "reclaim_after",
        ("%s for %.1f s, and the server is above its warning level"):format(session.state, session.state_for)
      )
    end
  end
  return findings
end
