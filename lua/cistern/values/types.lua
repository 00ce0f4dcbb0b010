-- How each PostgreSQL type is decoded. A plan is made the first time that a type turns up in a result.
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local json = require "cistern.values.json"

local kinds = core.kinds

-- A type's number is its OID. From this one on, the binding adds a base that stands for the database.
local FIRST_UNFIXED, BASE_UNIT = 10000, 4294967296

local types = {}

---@param number integer
---@return integer
function types.oid(number)
  return number % BASE_UNIT
end

---@class cistern.Type
---@field name string
---@field qualified? string with its schema
---@field element? integer of an array
---@field base? integer of a domain
---@field delimiter? string between its values in an array

-- The common built-in types, whose numbers never change: { its number, its array's }.
local BUILT_IN = {
  bool = { 16, 1000 },
  bytea = { 17, 1001 },
  char = { 18, 1002 },
  name = { 19, 1003 },
  int8 = { 20, 1016 },
  int2 = { 21, 1005 },
  int4 = { 23, 1007 },
  text = { 25, 1009 },
  oid = { 26, 1028 },
  json = { 114, 199 },
  float4 = { 700, 1021 },
  float8 = { 701, 1022 },
  inet = { 869, 1041 },
  bpchar = { 1042, 1014 },
  varchar = { 1043, 1015 },
  date = { 1082, 1182 },
  time = { 1083, 1183 },
  timestamp = { 1114, 1115 },
  timestamptz = { 1184, 1185 },
  interval = { 1186, 1187 },
  numeric = { 1700, 1231 },
  record = { 2249, 2287 },
  void = { 2278 },
  uuid = { 2950, 2951 },
  jsonb = { 3802, 3807 },
}

---@type table<integer, cistern.Type>
local built_in = {}
for name, numbers in pairs(BUILT_IN) do
  built_in[numbers[1]] = { name = name }
  if numbers[2] then
    built_in[numbers[2]] = { name = "_" .. name, element = numbers[1] }
  end
end

---The common built-in types, by OID.
types.BUILT_IN = built_in

local DEFAULTS = {
  bool = kinds.boolean,
  bytea = kinds.bytea,
  int2 = kinds.integer,
  int4 = kinds.integer,
  int8 = kinds.integer,
  float4 = kinds.float,
  float8 = kinds.float,
  json = json.decode,
  jsonb = json.decode,
}

local NAMED_PLANS = { text = kinds.text, json = json.decode }

local SQL_NAMES = {
  boolean = "bool",
  smallint = "int2",
  integer = "int4",
  int = "int4",
  bigint = "int8",
  real = "float4",
  ["double precision"] = "float8",
  decimal = "numeric",
  ["character varying"] = "varchar",
  ["timestamp with time zone"] = "timestamptz",
  ["timestamp without time zone"] = "timestamp",
}

---Gives the types named in $1, and those that they are made of.
types.LOOK_UP = [[
with recursive wanted(oid) as (
  select pg_catalog.unnest($1::pg_catalog.oid[])
  union
  select pg_catalog.unnest(array[t.typelem, t.typbasetype]) from pg_catalog.pg_type t join wanted using (oid)
)
select t.oid::int8, t.typname::text, n.nspname::text, t.typdelim::text, nullif(t.typbasetype::int8, 0),
  case when t.typoutput = 'pg_catalog.array_out'::pg_catalog.regproc and t.typtype <> 'd' then t.typelem::int8 end
from pg_catalog.pg_type t join wanted using (oid) join pg_catalog.pg_namespace n on n.oid = t.typnamespace]]

---The plans that read LOOK_UP's own result.
types.LOOK_UP_PLANS = { [20] = kinds.integer, [25] = kinds.text }

---@class cistern.Decoding
---@field plans table<integer, any> by type number, for the C module
---@field custom table<string, any> by type name
---@field catalog table<integer, cistern.Type> shared by a pool's views
---@field family table<cistern.Decoding, true> the pool's, and those of its views
local Decoding = {}
Decoding.__index = Decoding

---@param given any the option `types`
---@param parent? cistern.Decoding whose decoders it adds to, and whose catalog it shares
---@return cistern.Decoding? decoding
---@return string? message
---@return string? code
---@return table? details
function types.new(given, parent)
  if type(given) ~= "table" then
    return fail("invalid", "types must be a table of decoders by type name, not a %s", type(given))
  end
  local custom = setmetatable({}, { __index = parent and parent.custom })
  for name, decoder in pairs(given) do
    local plan = type(decoder) == "function" and decoder or NAMED_PLANS[decoder]
    if type(name) ~= "string" or not plan then
      return fail("invalid", 'types.%s must be a function, "text" or "json"', tostring(name))
    end
    custom[SQL_NAMES[name] or name] = plan
  end
  local catalog = parent and parent.catalog or setmetatable({}, { __index = built_in })
  local family = parent and parent.family or setmetatable({}, { __mode = "k" })
  local decoding = setmetatable({ plans = {}, custom = custom, catalog = catalog, family = family }, Decoding)
  family[decoding] = true
  return decoding
end

---Takes another's decoders in place of its own, and so do the views that add to them.
---@param other cistern.Decoding
function Decoding:replace(other)
  for name in pairs(self.custom) do
    self.custom[name] = nil
  end
  for name, plan in pairs(other.custom) do
    self.custom[name] = plan
  end
  for decoding in pairs(self.family) do
    decoding:learn(decoding.plans)
  end
end

function Decoding:plan(number)
  local found = self.catalog[number]
  local custom = self.custom[found.qualified or false] or self.custom[found.name]
  if custom then
    return custom
  elseif found.element then
    return { self:plan(found.element), self.catalog[found.element].delimiter or "," }
  elseif found.base then
    return self:plan(found.base)
  end
  return built_in[number] and DEFAULTS[found.name] or kinds.text
end

---A type, or for a domain the one that it is made of.
---@param number? integer
---@return cistern.Type?
function Decoding:base_type(number)
  local found = self.catalog[number or false]
  return found and found.base and self:base_type(found.base) or found
end

---The types among `numbers` that the server must be asked about, as LOOK_UP's parameter, or nil.
---@param known table<integer, any>
---@param numbers table<integer, true> from one result
---@return string? oids
---@return integer? base of those that are not built in, if there are any
function types.unknown(known, numbers)
  local list, base = {}, nil
  for number in pairs(numbers) do
    if not known[number] then
      local oid = types.oid(number)
      list[#list + 1], base = ("%.0f"):format(oid), oid >= FIRST_UNFIXED and number - oid or base
    end
  end
  return list[1] and "{" .. table.concat(list, ",") .. "}" or nil, base
end

---Makes the plans for `numbers`.
---@param numbers table<integer, true>
---@param rows? any[][] what LOOK_UP gave
---@param base? integer of the database that gave them
function Decoding:learn(numbers, rows, base)
  local function number_of(oid)
    return type(oid) == "number" and (oid >= FIRST_UNFIXED and base + oid or oid) or nil
  end
  for _, row in ipairs(rows or {}) do
    self.catalog[number_of(row[1])] = {
      name = row[2],
      qualified = row[3] .. "." .. row[2],
      delimiter = row[4],
      base = number_of(row[5]),
      element = number_of(row[6]),
    }
  end
  for number in pairs(numbers) do
    -- A type that was dropped since the statement ran is left as text.
    self.plans[number] = self.catalog[number] and self:plan(number) or kinds.text
  end
end

return types
