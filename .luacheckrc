-- One source serves Lua 5.4, LuaJIT and nginx, so the globals of all three are known.
std = "max+ngx_lua"
-- stylua decides where lines break.
max_line_length = false

files["spec"] = { std = "+busted" }
