-- Runs in nginx: a shop with one handler to browse and one to order, on the chosen driver. A handler answers
-- 503 if it got no connection in time, and raises on any other failure or on a wrong answer.
local cjson = require "cjson"

local app = {}

local PAGE = 20
local STATEMENT_TIMEOUT = 60 -- as cistern's default
local BROWSE = "select id, price from catalogue where id >= $1 order by id limit " .. PAGE
local TAKE_STOCK = "update stock set units = units - 1 where id = $1 and units > 0"
local WRITE_ORDER = "insert into orders (item) values ($1) returning item"
local WHOLE_ORDER = [[
  with taken as (update stock set units = units - 1 where id = $1 and units > 0 returning id)
  insert into orders (item) select id from taken returning item]]

-- A driver has query(sql, item, key) and order_in_transaction(item). Each returns rows, or nil if it was refused.
local drivers = {}
local driver, in_transaction

local REFUSED = { overloaded = true, timeout = true }

local function rows_unless_refused(rows, message, code)
  return assert(rows or REFUSED[code], message) and rows
end

function drivers.cistern(choice)
  local pool = assert(require("cistern").pool(choice.options))
  local function caller(key)
    if choice.names then
      return pool:with { client = "user " .. ngx.var.arg_user }
    end
    return choice.keys and key and pool:with { key = "item " .. key } or pool
  end
  return {
    query = function(sql, item, key)
      return rows_unless_refused(caller(key):query(sql, item))
    end,
    order_in_transaction = function(item)
      return rows_unless_refused(caller(item):transaction(function(conn)
        assert(assert(conn:query(TAKE_STOCK, item)).affected == 1, "no stock was taken")
        return conn:query(WRITE_ORDER, item)
      end))
    end,
  }
end

-- As pgmoon's README has it: a new object for each request, and keepalive afterwards. Values are escaped into
-- the text, which is pgmoon's faster way. `connect` gives that object, or nil if it was refused, and
-- `was_refused(pg, message)` judges a first statement that failed.
local function pgmoon_driver(connect, was_refused)
  local function query(pg, sql, item)
    return pg:query((sql:gsub("%$1", pg:escape_literal(item))))
  end
  local function start(sql, item)
    local pg = connect()
    if not pg then
      return nil
    end
    local rows, message = query(pg, sql, item)
    assert(rows or was_refused(pg, message), message)
    return rows and pg, rows
  end
  return {
    query = function(sql, item)
      local pg, rows = start(sql, item)
      return pg and assert(pg:keepalive()) and rows
    end,
    order_in_transaction = function(item)
      local pg = start("begin", item)
      if pg then
        assert(assert(query(pg, TAKE_STOCK, item)).affected_rows == 1, "no stock was taken")
        local rows = assert(query(pg, WRITE_ORDER, item))
        assert(pg:query "commit")
        return assert(pg:keepalive()) and rows
      end
    end,
  }
end

function drivers.pgmoon(choice)
  local pgmoon = require "pgmoon"
  local function connect()
    local pg = pgmoon.new(choice.options)
    pg:settimeout(choice.patience * 1000) -- which bounds the wait in nginx's backlog
    local connected, message = pg:connect()
    pg:settimeout(STATEMENT_TIMEOUT * 1000)
    return assert(connected or message == "timeout", message) and connected and pg
  end
  -- PgBouncer gives up on a waiting client with an error that pgmoon drops, and then hangs up.
  return pgmoon_driver(connect, function(_, message)
    return choice.behind_pgbouncer and message:find "closed$"
  end)
end

function drivers.adapter(choice)
  local pgmoon = require "cistern.pgmoon"
  assert(pgmoon.install { pool = assert(require("cistern").pool(choice.options)) })
  local function connect()
    local pg = pgmoon.new {}
    local connected, message = pg:connect()
    return assert(connected or REFUSED[pg:last_error()], message) and connected and pg
  end
  return pgmoon_driver(connect, function(pg)
    return REFUSED[pg:last_error()]
  end)
end

---Call it from init_by_lua.
---@param json string `in_transaction`, the driver's name, its options, and the rest of what that driver reads
function app.init(json)
  local choice = cjson.decode(json)
  driver, in_transaction = drivers[choice.driver](choice), choice.in_transaction
end

local function reply(served)
  ngx.status = served and 200 or 503
  ngx.header.content_length = 0
end

function app.browse()
  local first = tonumber(ngx.var.arg_item)
  local rows = driver.query(BROWSE, first)
  for index = 1, rows and PAGE or 0 do
    local id = first + index - 1
    assert(rows[index].id == id and rows[index].price == id % 97, "wrong rows")
  end
  reply(rows)
end

function app.order()
  local item = tonumber(ngx.var.arg_item)
  local rows
  if in_transaction then
    rows = driver.order_in_transaction(item)
  else
    rows = driver.query(WHOLE_ORDER, item, item)
  end
  assert(not rows or rows[1].item == item, "wrong order")
  reply(rows)
end

return app
