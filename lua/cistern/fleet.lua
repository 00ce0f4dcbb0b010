-- Orders for every member of a pool's budget. They are stored with it, and each member reads them as it renews.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local json = require "cistern.values.json"
local params = require "cistern.pool.params"
local read_options = require("cistern.pool.options").read
local schema = require "cistern.base.schema"

local protect, throw, try = exceptions.protect, exceptions.throw, exceptions.try

local fleet = {}

local LONGEST_OVERRIDE = 366 * 86400

local OVERRIDE = [[
  update cistern.budgets_v1 set last_order = last_order + 1, override_order = last_order + 1,
    override_min = $2, override_max = $3, override_until = now() + $4::float8 * interval '1 s', override_reason = $5
  where name = $1 returning last_order]]
local PAUSE = [[
  update cistern.budgets_v1 set last_order = last_order + 1, pause_order = last_order + 1, paused = $2
  where name = $1 returning last_order]]
local PROGRESS = [[
  select count(*) as members, count(*) filter (where last_order >= $2) as applied
  from cistern.members_v1 where budget = $1 and expires > now()]]
-- These two tables come with the first order that needs them, and whoever has a right on the budget's gets it on them.
-- Their names carry a version, as those do. core/budget/sql.c has the members' side.
local ADD_PARAMS = [[
  do $add$ declare right_ record; begin
    perform pg_catalog.pg_advisory_xact_lock(1667855220, 1);
    create table if not exists cistern.params_v1 (
      budget text primary key, last_order bigint not null,
      params jsonb not null check (jsonb_typeof(params) = 'object' and octet_length(params::text) <= 262144));
    create table if not exists cistern.params_taken_v1 (
      budget text, member bigint, last_order bigint not null, primary key (budget, member));
    for right_ in select * from pg_catalog.pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
                  where oid = 'cistern.budgets_v1'::regclass loop
      execute format('grant %s on cistern.params_v1, cistern.params_taken_v1 to %s', right_.privilege_type,
        case right_.grantee when 0 then 'public' else right_.grantee::regrole::text end);
    end loop;
  end $add$]]
local TABLES = [[
  select pg_catalog.to_regclass('cistern.budgets_v1') is not null as has_budgets,
    pg_catalog.to_regclass('cistern.params_v1') is not null as has_params]]
local SET_PARAMS = [[
  with numbered as (
    update cistern.budgets_v1 set last_order = last_order + 1 where name = $1 returning name, last_order)
  insert into cistern.params_v1 as old select name, last_order, $2::text::jsonb from numbered
  on conflict (budget) do update set last_order = excluded.last_order, params = case when $3::text is null then '{}'
    else old.params - array(select jsonb_array_elements_text($3::text::jsonb)) end || excluded.params
  returning last_order]]
local PARAMS = "select params::text from cistern.params_v1 where budget = $1"
-- A member of a release that has no parameters passes over such an order, and must not count.
local PARAMS_PROGRESS = [[
  select count(*) as members, count(*) filter (where $2 <= case
    when $2 <= p.last_order and $2 not in (pause_order, override_order) then t.last_order else m.last_order end) as applied
  from cistern.members_v1 m join cistern.budgets_v1 on name = m.budget
    left join cistern.params_v1 p on p.budget = name
    left join cistern.params_taken_v1 t on t.budget = name and member = id
  where name = $1 and expires > now()]]
local MEMBERS = [[
  select host, pid, pool, demand, greatest(min, 0) as min, max, claim, total,
    extract(epoch from now() - renewed)::float8 as renewed_ago
  from cistern.members_v1 where budget = $1 and expires > now() order by id]]

local NO_MEMBER = "no member has joined the budget yet"
local CHECK_VIOLATION = "23514"

local function budget_of(pool)
  local name = core.configured(pool.handle):get "budget.name"
  return name ~= "false" and name or throw("pool '%s' has no budget", pool.name)
end

-- As housekeeping, so that a pause can be lifted through a pool that it has paused.
local function housekeeping(pool)
  local view = assert(pool.pool:with { acquire_timeout = 5, query_timeout = 5 })
  view.view.internal = true
  core.view(view.view)
  return view
end

local function ask(pool, sql, ...)
  return housekeeping(pool):query(sql, budget_of(pool), ...)
end

local function find_tables(pool)
  budget_of(pool)
  return try(housekeeping(pool):query(TABLES))[1]
end

local function send_order(pool, sql, ...)
  local row = try(ask(pool, sql, ...))[1]
  return try(row, NO_MEMBER, "unavailable").last_order
end

local function send_override(pool, sizes, duration, reason)
  local options = read_options(try(schema.read({ min = schema.any, max = schema.any }, sizes, "override")))
  local seconds = try(schema.duration("duration", duration or 0))
  local min, max = tonumber(options:get "min" or ""), tonumber(options:get "max" or "")
  if not (min or max) or seconds <= 0 or seconds > LONGEST_OVERRIDE then
    throw "an override needs min or max, and a duration of at most a year"
  elseif min and max and min > max then
    throw("min (%d) must not be more than max (%d)", min, max)
  end
  return send_order(pool, OVERRIDE, min, max, seconds, reason or "override")
end

---Overrides every member's sizes for a time, or ends that.
---@param pool cistern.Pool
---@param sizes? { min?: integer, max?: integer }
---@param duration? number|string
---@param reason? string
---@return integer? order
---@return string? message
---@return string? code
---@return table? details
function fleet.override(pool, sizes, duration, reason)
  if not sizes then
    return protect(send_order, pool, OVERRIDE, nil, nil, nil, reason or "the override was ended")
  end
  expect(sizes, "table", "the sizes")
  return protect(send_override, pool, sizes, duration, reason)
end

---Pauses or resumes every member.
---@param pool cistern.Pool
---@param paused boolean
---@return integer? order
---@return string? message
---@return string? code
---@return table? details
function fleet.pause(pool, paused)
  expect(paused, "boolean", "paused")
  return protect(send_order, pool, PAUSE, paused)
end

---@param change cistern.ParamChange
local function send_params(pool, change)
  local found = find_tables(pool)
  if not found.has_params then
    try(found.has_budgets, NO_MEMBER, "unavailable")
    try(housekeeping(pool):query(ADD_PARAMS))
  end
  local reset = not change.resets_all and json.encode(json.array(change.reset)) or nil
  local order, message, code, details =
    protect(send_order, pool, SET_PARAMS, params.encode(change.set), reset)
  if code == CHECK_VIOLATION then -- whose details would show the values
    throw "the fleet's policy_params would be larger than 256 kB"
  end
  return try(order, message, code, details)
end

---Sets parameters of every member's policy, and leaves the others as they are.
---@param pool cistern.Pool
---@param values table<string, any> cistern.null takes one back to what each member has configured
---@return integer? order
---@return string? message
---@return string? code
---@return table? details
function fleet.set_params(pool, values)
  expect(values, "table", "the parameters")
  return protect(function()
    return send_params(pool, params.check(params.layers(pool), values))
  end)
end

---Takes every parameter back to what each member has configured.
---@param pool cistern.Pool
---@return integer? order
---@return string? message
---@return string? code
---@return table? details
function fleet.reset_params(pool)
  return protect(send_params, pool, { set = {}, reset = {}, resets_all = true })
end

---The parameters that are set for the fleet.
---@param pool cistern.Pool
---@return table<string, any>?
---@return string? message
---@return string? code
---@return table? details
function fleet.params(pool)
  return protect(function()
    local row = find_tables(pool).has_params and try(ask(pool, PARAMS))[1]
    return json.decode(row and row.params or "{}")
  end)
end

---How many members there are, and how many have carried out an order.
---@param pool cistern.Pool
---@param order integer
---@return { members: integer, applied: integer }?
---@return string? message
---@return string? code
---@return table? details
function fleet.progress(pool, order)
  return protect(function()
    return try(ask(pool, find_tables(pool).has_params and PARAMS_PROGRESS or PROGRESS, order))[1]
  end)
end

---The members whose claims stand, the oldest first.
---@param pool cistern.Pool
---@return table[]?
---@return string? message
---@return string? code
---@return table? details
function fleet.members(pool)
  return protect(ask, pool, MEMBERS)
end

return fleet
