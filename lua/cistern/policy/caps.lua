-- Caps on kinds of work, as client rules.
--
-- A rule in a decision replaces whatever rule its callers had, and a decision's rules replace the last one's. So a
-- cap is built on the rule that would apply without it, and a policy that is made of others takes their caps off
-- their rules, settles the rules, and puts the caps back on.
local host = require "cistern.policy.host"
local tables = require "cistern.base.tables"

local caps = {}

---@alias cistern.Caps table<string, integer> the most connections for each kind

local UNNAMEABLE = { ["*"] = true, ["(other)"] = true, ["(unnamed)"] = true }

-- For each table of rules that `apply` made: what it was given, and the rules that it added.
local origins = setmetatable({}, { __mode = "k" })

local function is_address(name)
  return name:find "^[%x.:]+$" ~= nil
end

local function is_range(name)
  return name:find "^[%x.:]+/%d+$" ~= nil
end

local function has_range(rules)
  for name in pairs(rules) do
    if is_range(name) then
      return true
    end
  end
  return false
end

local function is_statement_or_place(name)
  return name:find "%s" or name:find ":%d+$" and not is_address(name)
end

-- A client's rule would come before those.
local function limits_statement_or_place(rules)
  for name, rule in pairs(rules) do
    if (rule.max or rule.max_waiting) and is_statement_or_place(name) then
      return true
    end
  end
  return false
end

-- The rule to build on, or nothing if a rule by this name would free callers from a limit that they are under.
local function rule_under(name, rules, s)
  if UNNAMEABLE[name] or is_range(name) or host.check_decision { clients = { [name] = {} } } then
    return nil
  elseif rules[name] then
    return rules[name]
  elseif is_address(name) and has_range(rules) then
    return nil
  elseif (s.clients[name] or not is_statement_or_place(name)) and limits_statement_or_place(rules) then
    return nil
  end
  local any = rules["*"] or {}
  local counts_it_alone = not any.shared and s.clients[name]
  if (any.reserve or 0) > 0 or (any.max or any.max_waiting) and not counts_it_alone then
    return nil
  end
  return tables.merge(any, { shared = true })
end

local function capped_rule(name, most, rules, s)
  local rule = rule_under(name, rules, s)
  if not rule or rule.deny then
    return nil
  elseif not rule.max then
    local cap = { max = math.max(most, rule.reserve or 0), on_violation = "wait" }
    if not rule.max_waiting then -- to wait for a cap is no violation, and it has nothing else to report
      cap.log = false
    end
    return tables.merge(rule, cap)
  elseif (rule.on_violation or "wait") == "wait" then -- any other action is meant for the rule's own max
    return tables.merge(rule, { max = math.min(math.max(most, rule.reserve or 0), tonumber(rule.max)) })
  end
end

local function configured_rules(s)
  return s.configured and s.configured.clients or {}
end

---The rule that holds a kind to `most` connections and keeps all that the configured rules say of its callers, or
---nothing if there can be none.
---@param s cistern.Sample
---@param name string
---@param most integer
---@return table?
function caps.rule(s, name, most)
  return capped_rule(name, most, configured_rules(s), s)
end

---Whether the configured rules leave a way to cap this kind.
---@param name string
---@param s cistern.Sample
---@return boolean
function caps.can_cap(name, s)
  return caps.rule(s, name, 1) ~= nil
end

---The `clients` of a decision.
---@param given? table<string, table> the decision's other rules
---@param wanted cistern.Caps
---@param s cistern.Sample
---@return table<string, table>
function caps.apply(given, wanted, s)
  local rules, added = tables.merge(configured_rules(s), given or {}), {}
  for name, most in pairs(wanted) do
    added[name] = capped_rule(name, most, rules, s)
  end
  local clients = tables.merge(given or {}, added)
  origins[clients] = { given = given, wanted = wanted, added = added }
  return clients
end

---Takes the caps off a decision's `clients`, and adds them to `wanted`. Returns its other rules, or nothing if it
---has no word on those.
---@param clients? table<string, table>
---@param wanted cistern.Caps
---@return table<string, table>?
function caps.remove(clients, wanted)
  local origin = clients and origins[clients]
  if not (clients and origin) then
    return clients
  end
  for name, most in pairs(origin.wanted) do
    wanted[name] = math.min(most, wanted[name] or most)
  end
  local given = {} -- a script may have added rules of its own since
  for name, rule in pairs(clients) do
    given[name] = rule ~= origin.added[name] and rule or origin.given and origin.given[name]
  end
  return (origin.given or next(given)) and given or nil
end

---Returns a function for a policy to call on each run. It gives the `clients` to decide, or nothing if they are
---to stay as they are. The rules last until others are given, and the caps for that run only.
---@return fun(given: table?, wanted: cistern.Caps, s: cistern.Sample): table?
function caps.tracker()
  local rules, has_capped
  return function(given, wanted, s)
    rules, has_capped = given or rules, has_capped or next(wanted)
    return has_capped and caps.apply(rules, wanted, s) or given
  end
end

return caps
