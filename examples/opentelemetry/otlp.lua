-- Sends spans to an OpenTelemetry collector as OTLP/HTTP JSON, in batches and from a timer.
local cjson = require "cjson"
local json = require "cistern.json"

local MOST_QUEUED, TIMEOUT_MS = 8192, 5000

local otlp = {}

local queue, dropped, sending = {}, 0, false
local collector, resource

---As text, since a double cannot hold them.
---@param seconds number Unix time
---@return string
function otlp.nanoseconds(seconds)
  return ("%d%09d"):format(math.floor(seconds), math.floor(seconds % 1 * 1e9))
end

-- One byte that is not UTF-8, as in a client's name, can make a collector refuse the whole batch.
local function as_utf8(text)
  return text:find "[\128-\255]" and not json.encode(text) and text:gsub("[\128-\255]", "?") or text
end

---@param values table<string, string|integer>
---@return table[]
function otlp.attributes(values)
  local list = {}
  for key, value in pairs(values) do
    local typed = type(value) == "number" and { intValue = ("%d"):format(value) }
      or { stringValue = as_utf8(value) }
    list[#list + 1] = { key = key, value = typed }
  end
  return list
end

local function post(socket, body)
  socket:settimeout(TIMEOUT_MS)
  assert(socket:connect(collector.host, collector.port))
  assert(socket:send {
    ("POST /v1/traces HTTP/1.1\r\nHost: %s:%d\r\n"):format(collector.host, collector.port),
    ("Content-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"):format(#body),
    body,
  })
  local status = assert(socket:receive()):match "^HTTP/1%.%d (%d+)"
  assert(status == "200", "the collector answered " .. (status or "with no HTTP"))
end

local function flush()
  if not queue[1] or sending and not ngx.worker.exiting() then
    return
  end
  local spans, lost = queue, dropped
  queue, dropped, sending = {}, 0, true
  local body = cjson.encode {
    resourceSpans = {
      { resource = resource, scopeSpans = { { scope = { name = "cistern" }, spans = spans } } },
    },
  }
  local socket = ngx.socket.tcp()
  local sent, problem = pcall(post, socket, body)
  socket:close()
  sending = false
  if not sent then
    ngx.log(ngx.WARN, "otlp: dropped ", #spans + lost, " spans: ", problem)
  elseif lost > 0 then
    ngx.log(ngx.WARN, "otlp: dropped ", lost, " spans: the queue was full")
  end
end

---Queues a span. While the collector is behind, later ones are dropped.
---@param span table
function otlp.add(span)
  if #queue < MOST_QUEUED then
    queue[#queue + 1] = span
  else
    dropped = dropped + 1
  end
  -- A reload ends the regular timer, while the old worker still finishes its requests.
  if #queue == 1 and collector and ngx.worker.exiting() then
    ngx.timer.at(0, flush)
  end
end

---Call it in init_worker. A worker that is exiting sends its spans at once.
---@param options { endpoint: string, service: string, interval?: number }
function otlp.start(options)
  local host, port = options.endpoint:match "^http://([^/]+):(%d+)/?$"
  assert(host, "the collector's endpoint must be of the form http://host:port")
  collector = { host = host, port = tonumber(port) }
  resource = { attributes = otlp.attributes { ["service.name"] = options.service } }
  assert(ngx.timer.every(options.interval or 1, flush))
end

return otlp
