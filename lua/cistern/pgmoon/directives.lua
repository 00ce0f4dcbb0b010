-- The Lua module's directives, such as lua_ssl_trusted_certificate, which shape pgmoon's cosockets.
--
-- No Lua API gives them. But nginx's table of a module's directives says where each value is kept, whatever the
-- build, and the structs below are the start of those that every nginx module is compiled against.
local base = require "resty.core.base"
local ffi = require "ffi"

local ngx = rawget(_G, "ngx")

-- The names are private, since C declarations are global.
ffi.cdef [[
  typedef struct { size_t length; const char *data; } cistern_ngx_str;
  typedef struct { cistern_ngx_str name; uintptr_t type; void *set; uintptr_t conf, offset; void *post; } cistern_ngx_command;
  typedef struct { uintptr_t ctx_index, others[7]; cistern_ngx_command *commands; } cistern_ngx_module;
  typedef struct { uint32_t signature; void *connection, *ctx, *main_conf, *srv_conf; char **loc_conf; } cistern_ngx_request;
  typedef struct {
    uint32_t signature; void *connection; int64_t received; long start_sec; uintptr_t start_msec;
    void *log_handler, *ctx, *main_conf; char **srv_conf;
  } cistern_ngx_session;
  typedef struct { void *connection; cistern_ngx_session *session; } cistern_ngx_stream_request;
  extern cistern_ngx_module cistern_ngx_http_lua __asm__("ngx_http_lua_module");
  extern cistern_ngx_module cistern_ngx_stream_lua __asm__("ngx_stream_lua_module");
  extern void *cistern_ngx_cycle __asm__("ngx_cycle");
  intptr_t cistern_ngx_full_name(void *cycle, cistern_ngx_str *name, uintptr_t of_conf) __asm__("ngx_conf_full_name");
]]

local IN_HTTP = ngx.config.subsystem == "http"
local lua_module = IN_HTTP and ffi.C.cistern_ngx_http_lua or ffi.C.cistern_ngx_stream_lua

local offsets = {}
do
  local command = lua_module.commands
  while command.name.length > 0 do
    offsets[ffi.string(command.name.data, command.name.length)] = command.offset
    command = command + 1
  end
end

local function place_of(name)
  local request = base.get_request()
  if not request then
    return nil
  end
  local all = IN_HTTP and ffi.cast("cistern_ngx_request *", request).loc_conf
    or ffi.cast("cistern_ngx_stream_request *", request).session.srv_conf
  return all[lua_module.ctx_index] + offsets[name]
end

-- nginx takes memory for each, and never frees it.
local full_names = {}

local directives = {}

---The file that a directive names here, if it names one.
---@param name string
---@return string?
function directives.file(name)
  local value = ffi.cast("cistern_ngx_str *", place_of(name))
  if value == nil or value.length == 0 then
    return nil
  end
  local path = ffi.string(value.data, value.length)
  if not full_names[path] then
    local full = ffi.new("cistern_ngx_str", value[0])
    ffi.C.cistern_ngx_full_name(ffi.C.cistern_ngx_cycle, full, 1)
    full_names[path] = ffi.string(full.data, full.length)
  end
  return full_names[path]
end

---@param name string of a directive that takes a time
---@return number? seconds
function directives.seconds(name)
  local place = place_of(name)
  return place and tonumber(ffi.cast("uintptr_t *", place)[0]) / 1000
end

return directives
