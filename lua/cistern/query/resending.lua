-- Where a read_only lease goes once a replica has failed it. The core does this for the calls that have no lease.
local core = require "cistern.core"
local tables = require "cistern.base.tables"

local MOST_RESENT = 3

local resending = {}

local function may_use_replica(view)
  return view and view.read_only and not view.on_primary
end

local function for_primary(view)
  view.for_primary = view.for_primary or core.view(tables.merge(view, { on_primary = true }))
  return view.for_primary
end

---The same, but that no replica serves it.
---@param source cistern.Source
---@return cistern.Source
function resending.on_primary(source)
  return may_use_replica(source.view)
      and setmetatable({ view = for_primary(source.view) }, { __index = source })
    or source
end

---The view for another try after a failure, if another server may do better.
---@param source cistern.Source
---@param code string
---@return cistern.core.View?
function resending.view_after(source, code)
  local view = source.view
  if not (may_use_replica(view) and core.replicas(source.pool.handle)[1]) then
    return nil
  end
  local needs_primary = code:find "^40" or code == "0A000" or code == "55000"
  return needs_primary and for_primary(view) or code == "connection_lost" and view or nil
end

---Gives what `work(source, ...)` does, which leases a connection for one statement.
---@param source cistern.Source
---@param work function
---@param ... any
---@return any result
---@return any message
---@return string? code
---@return table? details
function resending.run(source, work, ...)
  if source.depth or not may_use_replica(source.view) then
    return work(source, ...)
  end
  local expires = source.expires or source.deadline and core.now() + source.deadline
  local own = setmetatable({ expires = expires }, { __index = source })
  local result, message, code, details = work(own, ...)
  for _ = 1, MOST_RESENT do
    local view = code and resending.view_after(own, code)
    if not view then
      break
    end
    own.view = view
    result, message, code, details = work(own, ...)
  end
  if message then
    return result, message, code, details
  end
  return result
end

return resending
