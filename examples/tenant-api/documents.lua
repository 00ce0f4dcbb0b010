-- A tenant's documents. No statement filters by tenant: `db` is a view, and the row policies do that.
-- Each function fails as a query does, or with the code `not_found` or `conflict`.
local cistern = require "cistern"
local json = require "cistern.json"

local documents = {}

-- The tenant's row stays locked until the commit, so its ids become visible in order. With a sequence, 8 could
-- commit before 7, and a reader who had paged past 8 would never see 7.
local CREATE = [[
  with next as (update public.tenants set last_id = last_id + 1 returning id, last_id)
  insert into public.documents (tenant_id, id, body) select id, last_id, $1::json from next
  returning id, version, body]]
local READ = "select id, version, body from public.documents where id = $1"
local PAGE = [[
  select id, version, body from public.documents
  where id > $1 and ($2::jsonb = '{}' or body::jsonb @> $2::jsonb) order by id limit $3]]
local REPLACE = [[
  update public.documents set body = $3::json, version = version + 1 where id = $1 and version = $2::bigint
  returning id, version, body]]
local DELETE = "delete from public.documents where id = $1 and version = $2::bigint returning id"

local function first(rows, ...)
  if not rows then
    return nil, ...
  elseif not rows[1] then
    return nil, "no such document", "not_found", {}
  end
  return rows[1]
end

-- A write that found no row was either too late, or for a document that is not there.
local function written(db, id, rows, ...)
  if not rows or rows[1] then
    return first(rows, ...)
  end
  local row, message, code, details = documents.read(db, id)
  if row then
    return nil, "the document has another version; read it again", "conflict", {}
  end
  return nil, message, code, details
end

-- JSON Merge Patch (RFC 7396). It keeps a list of its work, since a patch may be deeper than Lua's stack.
local function merge(document, patch)
  local work = { { document, patch } }
  for _, pair in ipairs(work) do
    local target, changes = pair[1], pair[2]
    for key, value in pairs(changes) do
      if value == cistern.null then
        target[key] = nil
      elseif json.type(value) == "object" then
        target[key] = json.type(target[key]) == "object" and target[key] or {}
        work[#work + 1] = { target[key], value }
      else
        target[key] = json.exact(changes, key)
      end
    end
  end
  return document
end

---@param db cistern.Pool
---@param tenant integer
---@param body table
---@return table? row, string? message, string? code, table? details
function documents.create(db, tenant, body)
  -- With the key, a tenant's burst waits in the pool, and not on that lock with a connection each.
  return first(db:with({ key = "tenant " .. tenant }):query(CREATE, cistern.json(body)))
end

---@param db cistern.Pool
---@param id string
---@return table? row, string? message, string? code, table? details
function documents.read(db, id)
  return first(db:query(READ, id))
end

---@param db cistern.Pool
---@param filter table what each document must contain
---@param after string an id
---@param limit number
---@return table? rows, string? message, string? code, table? details
function documents.page(db, filter, after, limit)
  return db:query(PAGE, after, cistern.json(filter), limit)
end

---@param db cistern.Pool
---@param id string
---@param version string
---@param body table
---@return table? row, string? message, string? code, table? details
function documents.replace(db, id, version, body)
  return written(db, id, db:query(REPLACE, id, version, cistern.json(body)))
end

---@param db cistern.Pool
---@param id string
---@param version string
---@param patch table
---@return table? row, string? message, string? code, table? details
function documents.edit(db, id, version, patch)
  local row, message, code, details =
    written(db, id, db:query(READ .. " and version = $2::bigint", id, version))
  if not row then
    return nil, message, code, details
  end
  return documents.replace(db, id, version, merge(row.body, patch))
end

---@param db cistern.Pool
---@param id string
---@param version string
---@return table? row, string? message, string? code, table? details
function documents.delete(db, id, version)
  return written(db, id, db:query(DELETE, id, version))
end

return documents
