-- Ends a job of many steps at its first failure, as LuaSocket's `try` and `protect` do. An exception never
-- reaches a user: the function that starts the job is protected, and returns it as a failure.
local exceptions = {}

local Exception = {}

---For bad input: its code is "invalid".
---@param format string
---@param ... any
---@return any never so that it can follow `or`
function exceptions.throw(format, ...)
  return error(setmetatable({ message = format:format(...), code = "invalid" }, Exception))
end

---As `assert`, for a call that fails with nil, a message, and perhaps a code and details.
---@generic T
---@param value T?
---@param message? any
---@param code? string
---@param details? table
---@return T
function exceptions.try(value, message, code, details)
  return value or error(setmetatable({ message = message, code = code, details = details }, Exception))
end

local function finish(returned, first, ...)
  if returned then
    return first, ...
  elseif getmetatable(first) ~= Exception then
    error(first, 0)
  end
  return nil, first.message, first.code, first.details or {}
end

---Calls `job`, and returns its exception as a failure. Any other error is raised again.
---@param job function
---@param ... any
---@return any ...
function exceptions.protect(job, ...)
  return finish(pcall(job, ...))
end

return exceptions
