-- The arguments of `atomic`: its steps and options, checked and laid out for the C module.
local core = require "cistern.core"
local schema = require "cistern.base.schema"
local transaction = require "cistern.query.transaction"

local MOST_STEPS, MOST_PARAMETERS = core.limits.steps, core.limits.parameters
local STEP_KEYS = { "expect", "n" }
local NO_OPTIONS = {}

---The SQL, and then its parameters.
---@class cistern.Step
---@field [integer] any
---@field expect? integer the rows that it must affect, or for a SELECT give
---@field n? integer the length of the list, as table.pack gives it

---@class cistern.PlannedStep
---@field sql string
---@field values cistern.Step
---@field count integer of its parameters
---@field expect? integer

---@class cistern.AtomicPlan
---@field [integer] cistern.PlannedStep
---@field options cistern.TransactionOptions

local read_expect = schema.whole(0, 2 ^ 53, "a count of rows")
local read_length = schema.whole(1, nil, "the length of the step, with its SQL")

local function is_index(key)
  return type(key) == "number" and key >= 1 and key % 1 == 0
end

---@return cistern.PlannedStep? step
---@return string? problem
local function read_step(step)
  if type(step) ~= "table" or type(step[1]) ~= "string" then
    return nil, 'it must be a list of the SQL and its parameters, such as { "select $1", 42 }'
  end
  local last, expect, problem = 1, step.expect, nil
  for key in pairs(step) do
    if is_index(key) then
      last = key > last and key or last
    elseif key ~= "expect" and key ~= "n" then
      local name = tostring(key)
      return nil, ("unknown key '%s': did you mean '%s'?"):format(name, core.nearest(name, STEP_KEYS))
    end
  end
  if expect ~= nil then
    expect, problem = read_expect("expect", expect)
  end
  if step.n ~= nil and not problem then
    local length
    length, problem = read_length("n", step.n)
    problem = problem or length < last and "it has values beyond its n" or nil
    last = length
  end
  if problem then
    return nil, problem
  end
  return { sql = step[1], values = step, count = last - 1, expect = expect }
end

local function refuse(step, message)
  return nil,
    step and ("step %d: %s"):format(step, message) or message,
    "invalid",
    { outcome = "not_sent", step = step }
end

-- Options stand beside the steps or among them.
local function read_options(steps, given)
  local last, named = 0, nil
  for key, value in pairs(steps) do
    if is_index(key) then
      last = key > last and key or last
    else
      named = named or {}
      named[key] = value
    end
  end
  if named and given then
    return last, nil, ("options are given twice: '%s' stands among the steps"):format(tostring(next(named)))
  elseif not (named or given) then
    return last, NO_OPTIONS
  end
  return last, transaction.options(named or given --[[@as table]], "atomic")
end

---@param steps table
---@param given? table
---@return cistern.AtomicPlan? plan
---@return string? message
---@return string? code
---@return table? details
return function(steps, given)
  if given and steps[1] == nil and given[1] ~= nil then
    steps, given = given, steps
  end
  local last, options, message = read_options(steps, given)
  if last > MOST_STEPS then
    return refuse(nil, ("%.0f steps: an atomic takes at most %d"):format(last, MOST_STEPS))
  end
  local plan, parameters = { options = options }, 0
  for i = 1, last do
    local step, problem = read_step(steps[i])
    if not step then
      return refuse(i, problem)
    elseif step.count > MOST_PARAMETERS - parameters then
      return refuse(nil, ("an atomic takes at most %d parameters in all"):format(MOST_PARAMETERS))
    end
    plan[i], parameters = step, parameters + step.count
  end
  if not options then
    return refuse(nil, message)
  end
  return plan
end
