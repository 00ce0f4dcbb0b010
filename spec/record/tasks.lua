-- Tasks for a worker's Lua state.
local tasks = {}

function tasks.query_own_pool(url, record)
  return #assert(assert(require("cistern").pool { url = url, record = record }):query "select 1")
end

return tasks
