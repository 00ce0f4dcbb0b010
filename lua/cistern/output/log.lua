-- The process's log: nginx's error log, or else standard error.
local ngx = rawget(_G, "ngx")

local NGINX_LEVELS = { error = "ERR", warn = "WARN", notice = "NOTICE", info = "INFO" }

---@param line string
---@param level "error"|"warn"|"notice"|"info"
return function(line, level)
  if ngx and ngx.log then
    ngx.log(ngx[NGINX_LEVELS[level]], line)
  else
    io.stderr:write(line .. "\n")
  end
end
