-- A pool that has replicas. Each is monitored as a pool of its own, and this joins them.
local json = require "cistern.output.json"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"
local unicode = require "cistern.output.unicode"

local servers = {}

---What changes with a replica's figures, apart from its pool's.
---@param pool cistern.Pool|cistern.ReplicaPool
---@return string?
function servers.mark(pool)
  local server = pool.server
  return server and ("%s %s %d %s"):format(server.state, server.lag or "", server.resent, server.reason or "")
end

---Only one that does not serve has a `state`, so a sum has that of any process that passes it over.
---@param pool cistern.Pool|cistern.ReplicaPool
---@return table?
function servers.gauges(pool)
  local server = pool.server
  return server
    and json.tidy {
      of = unicode.valid(pool.primary.name),
      address = server.name,
      state = server.state ~= "serving" and server.state or nil,
      reason = server.reason,
      lag = server.lag and totals.round(server.lag),
    }
end

local function row_of(name, pool)
  local row, replica =
    tables.pick(pool, { "min", "max", "total", "busy", "waiting", "resent" }), pool.replica or {}
  row.pool, row.is_replica, row.throughput = name, pool.replica ~= nil, pool.recent.rates.throughput
  row.state = replica.state or pool.down and "down" or pool.paused and "paused" or "serving"
  return tables.merge(row, tables.pick(replica, { "address", "reason", "lag" }))
end

---Gives a primary and each of its replicas the list `servers`, with a row for each of them.
---@param pools table<string, table> from totals.of
function servers.add_lists(pools)
  local families = {}
  for _, name in ipairs(tables.keys(pools)) do
    local primary = pools[name].replica and pools[name].replica.of
    if pools[primary] then
      families[primary] = families[primary] or { primary }
      table.insert(families[primary], name)
    end
  end
  for _, family in pairs(families) do
    for _, name in ipairs(family) do
      pools[name].servers = tables.map(family, function(member)
        return row_of(member, pools[member])
      end)
    end
  end
end

return servers
