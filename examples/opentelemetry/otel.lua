-- Turns cistern's spans into OpenTelemetry's, as children of the request's W3C `traceparent`.
local ffi = require "ffi"
local otlp = require "otlp"

-- The name is private, since C declarations are global.
ffi.cdef 'long otel_getrandom(void *buffer, size_t length, unsigned flags) __asm__("getrandom");'

local INTERNAL, CLIENT, STATUS_ERROR = 1, 3, 2
local TRACEPARENT = ("^(%s)%%-(%s)%%-(%s)%%-(%s)(.?)"):format(
  ("[0-9a-f]"):rep(2),
  ("[0-9a-f]"):rep(32),
  ("[0-9a-f]"):rep(16),
  ("[0-9a-f]"):rep(2)
)
local BATCHES = { atomic = true, batch = true }

local otel = {}

local random = ffi.new "uint32_t[2]"

local function new_id()
  assert(ffi.C.otel_getrandom(random, 8, 0) == 8)
  return ("%08x%08x"):format(random[0], random[1])
end

-- A header that is not valid is ignored. A later version may add fields.
local function read_traceparent(header)
  local version, trace_id, parent_id, flags, rest = (header or ""):match(TRACEPARENT)
  local is_whole = rest == "" or rest == "-" and version ~= "00"
  if is_whole and version ~= "ff" and trace_id:find "[^0]" and parent_id:find "[^0]" then
    return { trace_id = trace_id, parent_id = parent_id, sampled = tonumber(flags, 16) % 2 == 1 }
  end
end

local function header()
  return ngx.var.http_traceparent
end

-- A request with no traceparent, or a timer, has a trace of its own.
local function context()
  local ctx = ngx.ctx
  if not ctx.otel then
    -- ngx.var raises where there is no request.
    local has_request, given = pcall(header)
    ctx.otel = has_request and read_traceparent(given) or { trace_id = new_id() .. new_id(), sampled = true }
  end
  return ctx.otel
end

-- A transaction ends after its statements, so the first of those gives it its id.
local function id_of(span)
  span.id = span.id or new_id()
  return span.id
end

-- Such as "select items": the command, and the first table if that is plain to see.
local function summary(shape)
  local command, lower = shape:match "^%a+", shape:lower()
  lower = lower:gsub("distinct from", "distinct_from")
  local at = lower:match "^update ()" or lower:match "^insert into ()" or lower:match "^[^(]- from ()"
  at = at and (lower:match("^only ()", at) or at)
  local target = at and shape:match('^[%a_"][%w_."]*', at)
  target = target and not target:gsub('%b""', ""):find '"' and target
  return command and (target and command .. " " .. target or command):sub(1, 255)
end

local function describe(span)
  local is_batch = BATCHES[span.call] and span.count ~= 1
  local has_sql = span.call ~= "transaction" and span.call ~= "acquire"
  local name = has_sql and summary(span.shape) or nil
  if is_batch then
    name = span.call == "batch" and name and "BATCH " .. name or "BATCH"
  end
  -- Of a list of hosts, the span does not say which one answered.
  local has_one_host = span.host ~= "" and not span.host:find ","
  return name or has_sql and span.database or span.call,
    has_sql and CLIENT or INTERNAL,
    {
      ["db.system.name"] = "postgresql",
      ["db.namespace"] = span.database,
      -- Never span.sql, in which Lapis and pgmoon's users write their values.
      ["db.query.text"] = has_sql and span.shape or nil,
      ["db.query.summary"] = name,
      ["db.operation.name"] = is_batch and "BATCH" or span.command,
      ["db.operation.batch.size"] = is_batch and span.count or nil,
      ["db.response.returned_rows"] = has_sql and not span.code and span.returned or nil,
      ["db.response.status_code"] = span.code and span.code:match "^[%u%d]+$",
      ["db.client.connection.pool.name"] = span.pool,
      ["error.type"] = span.code,
      ["server.address"] = has_one_host and span.host or nil,
      ["server.port"] = has_one_host and tonumber(span.port) or nil,
      ["cistern.client"] = span.client,
      ["cistern.wait_us"] = math.floor(span.wait * 1e6),
      ["cistern.retries"] = span.retries > 0 and span.retries or nil,
    }
end

---The pool's `trace` function. It never waits.
---@param span cistern.Span
function otel.trace(span)
  -- The master has no ngx.ctx, and each worker would inherit its queue.
  local trace = ngx.get_phase() ~= "init" and context()
  if not (trace and trace.sampled) then
    return
  end
  local name, kind, attributes = describe(span)
  otlp.add {
    traceId = trace.trace_id,
    spanId = id_of(span),
    parentSpanId = span.parent and id_of(span.parent) or trace.parent_id,
    name = name,
    kind = kind,
    startTimeUnixNano = otlp.nanoseconds(span.started_at),
    endTimeUnixNano = otlp.nanoseconds(span.started_at + span.duration),
    attributes = otlp.attributes(attributes),
    status = span.code and { code = STATUS_ERROR },
  }
end

---A comment that ties a statement in PostgreSQL's log to this request's trace, or "" if it is in none.
---@return string
function otel.comment()
  local trace = ngx.get_phase() ~= "init" and context()
  if not (trace and trace.sampled and trace.parent_id) then
    return ""
  end
  return (" /*traceparent='00-%s-%s-01'*/"):format(trace.trace_id, trace.parent_id)
end

return otel
