-- A database at some address: its URL, and a way to look at it that does not go through cistern.
--
-- Fields: url, host, port, user, password, database.

local connect = require("spec.support.paths").native "observer"
local urls = require "socket.url"

local Database = {}
Database.__index = Database

local PARTS = { "host", "port", "user", "password", "database" }

local function format_url(address, parameters)
  local query = {}
  for name, value in pairs(parameters) do
    query[#query + 1] = name .. "=" .. urls.escape(tostring(value))
  end
  table.sort(query)
  return ("postgresql://%s%s@%s:%d/%s%s"):format(
    address.user,
    address.password and ":" .. urls.escape(address.password) or "",
    address.host,
    address.port,
    address.database,
    #query > 0 and "?" .. table.concat(query, "&") or ""
  )
end

--- Fills in `url`. The object may have a class of its own that inherits from Database.
function Database.new(address, class)
  address.url = format_url(address, {})
  return setmetatable(address, class or Database)
end

--- Plain values from which Database.new makes this database again, in another process.
function Database:address()
  return { host = self.host, port = self.port, user = self.user, database = self.database }
end

--- The URL with some parts changed. Any other field becomes a parameter, such as sslmode = "require".
function Database:url_with(changes)
  local address, parameters = {}, {}
  for name, value in pairs(changes) do
    parameters[name] = value
  end
  for _, part in ipairs(PARTS) do
    address[part], parameters[part] = changes[part] or self[part], nil
  end
  return format_url(address, parameters)
end

--- A session that stays open, for holding locks and the like, with :sql(text) and :close().
function Database:connect()
  return assert(connect(self.url))
end

--- Runs statements in a session of their own. Returns the last one's rows, with text values. Raises on failure.
function Database:sql(text)
  local session = self:connect()
  local succeeded, rows = pcall(session.sql, session, text)
  session:close()
  if not succeeded then
    error(rows, 2)
  end
  return rows
end

--- The text of a one-column query's first row.
function Database:value(text)
  return (select(2, next(self:sql(text)[1] or {})))
end

function Database:number(text)
  return tonumber(self:value(text))
end

--- How many clients this database has, besides our own looks. `condition` is SQL on pg_stat_activity.
function Database:sessions(condition)
  return self:number(([[
    select count(*) from pg_stat_activity
    where datname = current_database() and backend_type = 'client backend'
      and application_name <> 'observer' and (%s)]]):format(condition or "true"))
end

--- Makes another, empty database on the same server.
function Database:create_database(name)
  self:sql("create database " .. name)
  local address = self:address()
  address.database = name
  return Database.new(address)
end

return Database
