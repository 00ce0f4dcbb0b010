-- A path as a server's configuration means it: in nginx, a relative one is under the prefix.

---@param path string
---@return string
return function(path)
  local ngx = rawget(_G, "ngx")
  if ngx and ngx.config and path:sub(1, 1) ~= "/" then
    return (ngx.config.prefix():gsub("/*$", "/", 1)) .. path
  end
  return path
end
