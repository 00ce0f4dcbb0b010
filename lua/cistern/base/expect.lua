---Raises, at the caller of the function that calls this, unless `value` has the type. An argument of the wrong
---type is a programming mistake, where a wrong option is a failure.
---@param value any
---@param wanted type
---@param what string
return function(value, wanted, what)
  if type(value) ~= wanted then
    error(("%s must be a %s, not %s"):format(what, wanted, value == nil and "nil" or "a " .. type(value)), 3)
  end
end
