-- Runs in nginx: serves each kind of a night's work. It answers 503 if it was refused or timed out, and raises on any
-- other failure.
local cjson = require "cjson"

local app = {}

local REFUSED = { overloaded = true, timeout = true, query_timeout = true }
local pool, kinds

---Call it from init_by_lua.
---@param json string the pool's `options`, and `kinds` by name: each has `sql`, and perhaps `named`, `keyed` and `think`
function app.init(json)
  local night = cjson.decode(json)
  pool, kinds = assert(require("cistern").pool(night.options)), night.kinds
end

function app.serve()
  local name, item = ngx.var.arg_kind, tonumber(ngx.var.arg_item)
  local kind = kinds[name]
  local view = pool:with { client = kind.named and name or nil, key = kind.keyed and "item " .. item or nil }
  local rows, message, code
  if kind.think then
    rows, message, code = view:transaction(function(conn)
      local taken = assert(conn:query(kind.sql, item))
      ngx.sleep(kind.think)
      return taken
    end)
  else
    rows, message, code = view:query(kind.sql, item)
  end
  assert(rows and rows[1].id == item or REFUSED[code], message)
  ngx.status = rows and 200 or 503
  ngx.header.content_length = 0
end

return app
