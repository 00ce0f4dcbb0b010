---A failure in the shape that every cistern function returns it. As with Lua's own `fail`, nothing is raised.
---@param code string
---@param format string
---@param ... any
---@return nil
---@return string message
---@return string code
---@return table details
return function(code, format, ...)
  return nil, format:format(...), code, {}
end
