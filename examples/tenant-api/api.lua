-- The HTTP side: who is calling, what they ask for, and the status of each failure.
local cistern = require "cistern"
local documents = require "documents"
local json = require "cistern.json"

local api = {}

local DEFAULT_PAGE, LARGEST_PAGE = 20, 100

local FIND_TENANT = "select tenant_id from public.tokens where hash = sha256(convert_to($1, 'UTF8'))"

-- The database is busy or away, so the same request may work a little later.
local AWAY = {
  overloaded = true,
  timeout = true,
  unavailable = true,
  connection_lost = true,
  query_timeout = true,
}

-- Sends the reply and ends the request.
local function reply(status, body)
  local text = body and assert(json.encode(body)) .. "\n" or ""
  ngx.status = status
  ngx.header["Content-Length"] = body and #text
  ngx.print(text)
  return ngx.exit(ngx.HTTP_OK)
end

local function refuse(status, message)
  return reply(status, { error = message })
end

-- Gives a call's result, or ends the request with its failure.
local function check(result, message, code, details)
  if result then
    return result
  elseif code == "not_found" then
    return refuse(404, message)
  elseif code == "conflict" then
    return refuse(409, message)
  elseif details.constraint == "body_fits" then
    return refuse(413, "the document is larger than 64 kB")
  elseif code:find "^22" or code == "54001" then -- a value that PostgreSQL cannot hold, or nested too deeply
    return refuse(400, message)
  elseif AWAY[code] then
    ngx.header["Retry-After"] = math.ceil(details.retry_after or 1)
    return reply(503, { error = "the database is busy or away", outcome = details.outcome })
  end
  ngx.log(ngx.ERR, "tenant-api: ", message)
  return refuse(500, "something went wrong")
end

-- The pool as the caller's tenant sees it.
local function authenticate()
  local pool = cistern.get "api"
  local token = (ngx.var.http_authorization or ""):match "^[Bb]earer +(%x+)$"
  local found = token and check(pool:query(FIND_TENANT, token))[1]
  if not found then
    ngx.header["WWW-Authenticate"] = "Bearer"
    return refuse(401, "send a valid token, as Authorization: Bearer TOKEN")
  end
  -- The role is named too, so that the row policies hold even if DATABASE_URL is the owner's.
  return pool:with { settings = { role = "tenant_api", ["app.tenant"] = found.tenant_id } }, found.tenant_id
end

local function object(text, what)
  local value, message = json.decode(text)
  return json.type(value) == "object" and value or refuse(400, message or what .. " must be a JSON object")
end

local function body()
  ngx.req.read_body()
  local text, path = ngx.req.get_body_data(), ngx.req.get_body_file()
  if path then -- one that came in very many chunks
    local file = assert(io.open(path, "rb"))
    text = file:read "*a"
    file:close()
  end
  return object(text or "", "the body")
end

local function argument(name)
  local value = ngx.req.get_uri_args()[name]
  if value and type(value) ~= "string" then
    return refuse(400, name .. " needs one value")
  end
  return value
end

-- It stays text, since LuaJIT's numbers cannot hold every bigint.
local function digits(name, default)
  return (argument(name) or default or ""):match "^%d+$" or refuse(400, name .. " must be a whole number")
end

local function shown(row)
  return { id = json.number(row.id), version = json.number(row.version), body = row.body }
end

local collection, member = {}, {}

function collection.GET(db)
  local after, limit = digits("after", "0"), tonumber(digits("limit", tostring(DEFAULT_PAGE)))
  if limit < 1 or limit > LARGEST_PAGE then
    return refuse(400, "limit must be from 1 to " .. LARGEST_PAGE)
  end
  local rows = check(documents.page(db, object(argument "where" or "{}", "where"), after, limit))
  local page = cistern.json_array {}
  for index, row in ipairs(rows) do
    page[index] = shown(row)
  end
  return reply(200, { documents = page })
end

function collection.POST(db, tenant)
  local row = check(documents.create(db, tenant, body()))
  ngx.header["Location"] = "/documents/" .. json.encode(json.number(row.id))
  return reply(201, shown(row))
end

function member.GET(db, _, id)
  return reply(200, shown(check(documents.read(db, id))))
end

function member.PUT(db, _, id)
  return reply(200, shown(check(documents.replace(db, id, digits "version", body()))))
end

function member.PATCH(db, _, id)
  return reply(200, shown(check(documents.edit(db, id, digits "version", body()))))
end

function member.DELETE(db, _, id)
  check(documents.delete(db, id, digits "version"))
  return reply(204)
end

---Makes the pool. Call it from init_by_lua; each worker then gets connections of its own.
function api.init()
  assert(cistern.pool { name = "api", url = assert(os.getenv "DATABASE_URL", "set DATABASE_URL") })
end

---Answers a request.
function api.serve()
  local id = ngx.var.uri:match "^/documents/(%d+)$"
  local methods = id and member or ngx.var.uri == "/documents" and collection or refuse(404, "no such path")
  local handle = methods[ngx.req.get_method()]
  if not handle then
    ngx.header["Allow"] = id and "GET, PUT, PATCH, DELETE" or "GET, POST"
    return refuse(405, "no such method")
  end
  local db, tenant = authenticate()
  return handle(db, tenant, id)
end

return api
