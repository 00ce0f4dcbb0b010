-- Tries a write every 10 ms, allowing each a second, and logs "start end ok" on the monotonic clock.
local cistern = require "cistern"

local WRITE = "insert into probes default values"
local DEADLINE = 1

local prober = {}

local function probe(log_path, attempt)
  local log = assert(io.open(log_path, "w"))
  log:setvbuf "line"
  local last = cistern.now() + 120
  while cistern.now() < last do
    local started = cistern.now()
    local ok = attempt()
    log:write(("%.6f %.6f %d\n"):format(started, cistern.now(), ok and 1 or 0))
    cistern.sleep(0.01)
  end
end

---@param log_path string
---@param first integer the primary's port
---@param second integer the standby's
function prober.cistern(log_path, first, second)
  local url =
    "postgresql://postgres@127.0.0.1:%d,127.0.0.1:%d/postgres?target_session_attrs=read-write&sslmode=disable"
  local pool = assert(cistern.pool { url = url:format(first, second), min = 4 }):with { deadline = DEADLINE }
  probe(log_path, function()
    return pool:query(WRITE)
  end)
end

---pgmoon takes one host, so this moves to the other after each failure, as an application would have to.
---@param log_path string
---@param first integer
---@param second integer
function prober.pgmoon(log_path, first, second)
  probe(log_path, function()
    local pg =
      require("pgmoon").new { host = "127.0.0.1", port = first, user = "postgres", database = "postgres" }
    pg:settimeout(DEADLINE * 1000)
    local returned, ok = pcall(function()
      return pg:connect() and pg:query(WRITE) and pg:keepalive()
    end)
    if not (returned and ok) then
      pcall(pg.disconnect, pg)
      first, second = second, first
    end
    return returned and ok
  end)
end

return prober
