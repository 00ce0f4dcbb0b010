-- A pool on its way to another Lua state: the binding carries its handle, and this the rest.
local core = require "cistern.core"
local json = require "cistern.values.json"
local pools = require "cistern.pool"
local tables = require "cistern.base.tables"

local pool_transfer = {}

local DECODER_NAMES = { [core.kinds.text] = "text", [json.decode] = "json" }

-- A view's decoders inherit from its parent's. One that is a function cannot cross.
local function named_decoders(custom, into)
  local parent = getmetatable(custom).__index
  if parent then
    named_decoders(parent, into)
  end
  for name, plan in pairs(custom) do
    into[name] = DECODER_NAMES[plan]
  end
  return into
end

---What to give to `with` on the other side, if anything.
---@param pool table a pool or a view
---@return table? options
function pool_transfer.leave(pool)
  local options = tables.copy(pool.options or {})
  local types = named_decoders((pool.decoding or pool.pool.root_decoding).custom, {})
  options.types = next(types) and types or nil
  return next(options) and options or nil
end

---@param handle userdata
---@param options table?
---@return cistern.Pool
function pool_transfer.arrive(handle, options)
  local pool = pools.adopt(handle)
  return options and assert(pool:with(options)) or pool
end

return pool_transfer
