-- A path as a server's configuration means it: in nginx, a relative one is under the prefix. The prefix of the
-- resty command is a temporary folder, so there a path stays relative to the working one.

---@param path string
---@return string
return function(path)
  local ngx = rawget(_G, "ngx")
  if ngx and ngx.config and not ngx.config.is_console and path:sub(1, 1) ~= "/" then
    return (ngx.config.prefix():gsub("/*$", "/", 1)) .. path
  end
  return path
end
