-- The demo's data: the shop's tables, in a schema that is made for each day and dropped after it.
local cistern = require "cistern"
local files = require "spec.support.files"
local paths = require "spec.support.paths"

local SHOP = paths.root .. "/examples/shop/"

local Store = {}
Store.__index = Store

local function checked(result, message)
  return result or error(message, 0)
end

---@param url string
function Store.open(url)
  local schema = ("cistern_demo_%08x"):format(math.random(0, 0xffffffff))
  local init_sql = "set search_path = " .. schema
  local pool = checked(cistern.pool { name = "demo", url = url, min = 1, max = 1, init_sql = init_sql })
  checked(pool:wait_ready(5))
  return setmetatable({ pool = pool, url = url, schema = schema, init_sql = init_sql }, Store)
end

---How many more connections the server accepts from an ordinary user.
function Store:room()
  return checked(self.pool:query [[
    select current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
      - (select sum(numbackends)::int from pg_stat_database) as room]])[1].room
end

function Store:create()
  checked(self.pool:script(table.concat({
    "create schema " .. self.schema .. ";",
    files.read(SHOP .. "schema.sql"),
    files.read(SHOP .. "demo/slow.sql"),
    "create table opening_stock as table stock",
  }, "\n")))
  self.created = true
end

---The orders, the units in them, and how many items have a stock that does not match their orders.
---@return { orders: integer, units: integer, mismatched: integer }
function Store:audit()
  return checked(self.pool:query [[
    select coalesce(sum(orders), 0)::int as orders, coalesce(sum(sold), 0)::int as units,
      count(*) filter (where opening_stock.units - stock.units <> coalesce(sold, 0)) as mismatched
    from opening_stock join stock using (item_id)
    left join (select item_id, count(*) as orders, sum(quantity) as sold from orders group by item_id) as sales
      using (item_id)]])[1]
end

function Store:drop()
  if self.created then
    checked(self.pool:query("drop schema " .. self.schema .. " cascade"))
    self.created = false
  end
end

return Store
