-- A pool's replicas. The core sends callers to their pools, so an operator gets only the methods that see and steer.
local control = require "cistern.pool.control"
local core = require "cistern.core"
local tables = require "cistern.base.tables"

---@class cistern.ReplicaPool: cistern.Pool
---@field primary cistern.Pool
---@field server cistern.core.Replica as it was last listed
local ReplicaPool = tables.copy(control)
ReplicaPool.__index = ReplicaPool

local replicas = {}

local NONE = {}

---Each goes by its place, so that an address is in no label.
---@param primary cistern.Pool
---@return cistern.ReplicaPool[]
function replicas.pools(primary)
  local servers, earlier = core.replicas(primary.handle), primary.replica_pools or NONE
  local list = servers[1] and {} or NONE
  for _, server in ipairs(servers) do
    local pool = earlier[#list + 1] ---@type cistern.ReplicaPool?
    if not (pool and pool.server.id == server.id) then
      local handle, name =
        core.replica(primary.handle, server.name), ("%s/replica%d"):format(primary.name, #list + 1)
      pool = handle and setmetatable({ handle = handle, name = name, primary = primary }, ReplicaPool)
    end
    if pool then
      list[#list + 1], pool.pool, pool.server = pool, pool, server
    end
  end
  primary.replica_pools = list
  return list
end

---The statistics of each, with its `state`, `reason`, `lag`, `resent` and `pool`.
---@param source cistern.Pool
---@return table[]
function replicas.list(source)
  return tables.map(replicas.pools(source.pool), function(pool)
    local entry = tables.merge(pool:stats(), pool.server)
    entry.pool, entry.id = pool, nil
    return entry
  end)
end

return replicas
