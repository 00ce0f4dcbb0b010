-- Runs in nginx. Each request reads rows from a random place with the chosen driver, checks every one of
-- them, and answers with a short line.
local accounts = require "bench.harness.accounts"
local cjson = require "cjson"

local app = {}

local ROWS, balance = accounts.ROWS, accounts.balance
local drivers = {}
local fetch, rows_wanted, pool, pool_key
local served, wrong, running = 0, 0, 0

function drivers.cistern(choice)
  local cistern = require "cistern"
  if pool and pool_key == choice.key then
    assert(pool:configure(choice.options))
  else
    local previous = pool
    pool, pool_key = assert(cistern.pool(choice.options)), choice.key
    if previous then
      -- However small it was, its queue must be served before the next measurement starts.
      assert(previous:configure { policy = false, min = 32, max = 32 })
      assert(previous:wait_ready(30))
      assert(previous:close { timeout = 30 })
    end
  end
  assert(pool:wait_ready(30))
  return function(sql, ...)
    return pool:query(sql, ...)
  end
end

-- As pgmoon's README has it: a new object for each request, and keepalive afterwards.
function drivers.pgmoon(choice)
  local pgmoon = require "pgmoon"
  local options = choice.options
  -- pgmoon binds a number as numeric, which would not use the index without a cast.
  local placeholder, texts = choice.extended and "%0::integer" or "%%s", {}
  for _, sql in ipairs { accounts.ONE, accounts.RANGE } do
    texts[sql] = sql:gsub("%$%d", placeholder)
  end
  return function(sql, ...)
    local pg = pgmoon.new(options)
    assert(pg:connect())
    local rows, message
    if choice.extended then
      rows, message = pg:query(texts[sql], ...)
    else
      local first, last = ...
      rows, message = pg:query(texts[sql]:format(pg:escape_literal(first), last and pg:escape_literal(last)))
    end
    assert(pg:keepalive())
    return rows, message
  end
end

---Chooses the driver. The body is JSON: driver, options, rows, and a key; a new key makes a new cistern pool.
function app.use()
  ngx.req.read_body()
  local choice = cjson.decode(ngx.req.get_body_data())
  rows_wanted = choice.rows
  fetch = drivers[choice.driver](choice)
end

local function is_right(rows, first, count)
  if #rows ~= count then
    return false
  end
  for index = 1, count do
    local row, id = rows[index], first + index - 1
    if row.id ~= id or row.balance ~= balance(id) or #row.note ~= 64 then
      return false
    end
  end
  return true
end

function app.lookup()
  local count = rows_wanted
  local first = math.random(ROWS - count + 1)
  local rows, message
  running = running + 1
  if count == 1 then
    rows, message = fetch(accounts.ONE, first)
  else
    rows, message = fetch(accounts.RANGE, first, first + count - 1)
  end
  running = running - 1
  if not (rows and is_right(rows, first, count)) then
    wrong = wrong + 1
    error(message or "wrong rows")
  end
  served = served + 1
  ngx.header.content_length = 3
  ngx.print "ok\n"
end

function app.figures()
  ngx.update_time()
  local busy = pool and pool:stats().busy
  ngx.print(cjson.encode { served = served, wrong = wrong, running = running, busy = busy, at = ngx.now() })
end

return app
