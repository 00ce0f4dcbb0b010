-- The demo's database: the shop's tables, in a schema that is made for each run and dropped after it, and the
-- network in front of them.
local Database = require "spec.support.database"
local cistern = require "cistern"
local files = require "spec.support.files"
local paths = require "spec.support.paths"
local proxy = require "spec.support.proxy"
local urls = require "socket.url"

local SHOP = paths.root .. "/examples/shop/"

local LOOPBACK = { localhost = true, ["127.0.0.1"] = true }

---@class demo.Store
---@field url string
---@field port integer? the proxy's, in place of the URL's
---@field schema string
---@field init_sql string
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

-- The port of a URL that plainly names a server on loopback, which is all that the proxy can reach.
local function loopback_port(url)
  local parts = urls.parse(url) or {}
  local elsewhere = (parts.query or ""):find "host" or (parts.query or ""):find "port"
  return LOOPBACK[parts.host] and not elsewhere and tonumber(parts.port or os.getenv "PGPORT" or 5432)
end

---Puts a proxy with these delays in front of the server, and returns whether it could.
---@param delays table as for spec.support.proxy
---@return boolean
function Store:add_delays(delays)
  local port = loopback_port(self.url)
  if not port then
    return false
  end
  local network =
    proxy.start(Database.new { host = "127.0.0.1", port = port, user = "", database = "" }, delays)
  -- A password file, for one, may hold only for the server's own port.
  local trial =
    checked(cistern.pool { name = "trial", url = self.url, port = network.port, min = 1, max = 1 })
  self.port = trial:wait_ready(5) and network.port or nil
  trial:close()
  return self.port ~= nil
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
    "update stock set units = 100000000;",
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
    left join (select item_id, count(*) as orders, sum(quantity) as sold from stored_orders group by item_id)
      as sales using (item_id)]])[1]
end

function Store:drop()
  if self.created then
    checked(self.pool:query("drop schema " .. self.schema .. " cascade"))
    self.created = false
  end
end

return Store
