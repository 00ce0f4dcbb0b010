-- How each PostgreSQL type is written as JSON text, by the rules of the server's to_json. The form of a plan is
-- in binding/values/json_text.h.
local core = require "cistern.core"
local types = require "cistern.values.types"

local json_plans = {}

local function refusal(format, ...)
  return "!" .. format:format(...) .. "\0"
end

local ADVICE = "select to_json of it, or cast it to text"
local UNTYPED = refusal("the server does not tell the types inside it: %s", ADVICE)
local DROPPED = refusal("its type is gone, or is another session's: %s", ADVICE)

-- The built-in types that are not strings, by OID.
local SPECIAL = {
  [16] = "b",
  [20] = "n",
  [21] = "n",
  [22] = "vn", -- int2vector
  [23] = "n",
  [30] = "vs", -- oidvector
  [114] = "j",
  [700] = "n",
  [701] = "n",
  [1082] = "t",
  [1114] = "t",
  [1184] = "t",
  [1700] = "n",
  [2249] = UNTYPED, -- record
  [2277] = UNTYPED, -- anyarray
  [3802] = "j",
}

local BUILT_IN = {}
for oid, found in pairs(types.BUILT_IN) do
  BUILT_IN[oid] = (found.element and "[," or "") .. (SPECIAL[found.element or oid] or "s")
end

---Gives the types named in $1, and those that they are made of.
json_plans.LOOK_UP = [[
with recursive wanted(oid) as (
  select pg_catalog.unnest($1::pg_catalog.oid[])
  union
  select pg_catalog.unnest(array[t.typelem, t.typbasetype] || array(
    select atttypid from pg_catalog.pg_attribute where attrelid = t.typrelid and attnum > 0 and not attisdropped))
  from pg_catalog.pg_type t join wanted using (oid)
)
select t.oid::int8, t.typname::text, t.typtype::text, t.typdelim::text, t.typbasetype::int8,
  case when t.typoutput = 'pg_catalog.array_out'::pg_catalog.regproc then t.typelem::int8 else 0 end,
  coalesce((select p.prosrc from pg_catalog.pg_cast c join pg_catalog.pg_proc p on p.oid = c.castfunc
    where c.castsource = t.oid and c.casttarget = 114 and t.oid >= 16384), 'none'),
  coalesce(f.names, '{}'), coalesce(f.types, '{}')
from pg_catalog.pg_type t join wanted using (oid), lateral (
  select pg_catalog.array_agg(attname::text order by attnum), pg_catalog.array_agg(atttypid::int8 order by attnum)
  from pg_catalog.pg_attribute where attrelid = t.typrelid and attnum > 0 and not attisdropped) as f(names, types)]]

---The plans that read LOOK_UP's own result.
json_plans.LOOK_UP_PLANS = {
  [20] = core.kinds.integer,
  [25] = core.kinds.text,
  [1009] = { core.kinds.text, "," },
  [1016] = { core.kinds.integer, "," },
}

local function by_oid(rows)
  local catalog = {}
  for _, row in ipairs(rows) do
    catalog[row[1]] = {
      name = row[2],
      kind = row[3],
      delimiter = row[4],
      base = row[5],
      element = row[6],
      cast = row[7],
      field_names = row[8],
      field_types = row[9],
    }
  end
  return catalog
end

-- The second result tells whether the plan lasts. A composite's fields can be renamed at any time, and nothing in
-- a reply would show it.
local function plan_for(catalog, oid)
  local found = catalog[oid]
  if SPECIAL[oid] then
    return SPECIAL[oid], true
  elseif not found then
    return DROPPED, false
  elseif found.kind == "d" then
    return plan_for(catalog, found.base)
  elseif found.element ~= 0 then
    local plan, lasts = plan_for(catalog, found.element)
    return "[" .. catalog[found.element].delimiter .. plan, lasts
  elseif found.kind == "c" then
    local fields = {}
    for i, name in ipairs(found.field_names) do
      fields[i] = ":" .. name .. "\0" .. plan_for(catalog, found.field_types[i])
    end
    return "(" .. table.concat(fields) .. ")", false
  elseif found.cast == "hstore_to_json" then
    return "h", true
  elseif found.cast ~= "none" then
    return refusal(
      "the type %s has its own cast to json, which only the server can run: %s",
      found.name,
      ADVICE
    ),
      false
  end
  return "s", true
end

---The plans that need no look-up, by type number. A pool adds those that last.
---@return table<integer, string>
function json_plans.new()
  local plans = {}
  for oid, plan in pairs(BUILT_IN) do
    plans[oid] = plan
  end
  return plans
end

---@param lasting table<integer, string>
---@param numbers table<integer, true> the types of one result
---@param rows any[][] what LOOK_UP gave for those that `lasting` lacks
---@return table<integer, string> plans for that result
function json_plans.learn(lasting, numbers, rows)
  local catalog, plans = by_oid(rows), {}
  for number in pairs(numbers) do
    local plan, lasts = lasting[number], true
    if not plan then
      plan, lasts = plan_for(catalog, types.oid(number))
    end
    plans[number], lasting[number] = plan, lasts and plan or nil
  end
  return plans
end

return json_plans
