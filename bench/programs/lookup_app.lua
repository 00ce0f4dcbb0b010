-- Runs in nginx. Each request works on rows from a random place with the chosen driver, and checks its answer.
local accounts = require "bench.harness.accounts"
local cjson = require "cjson"

local app = {}

local ROWS, balance = accounts.ROWS, accounts.balance
local CHECKED_PAGES = 200 -- one in this many
local drivers = {}
local driver, rows_wanted, pool, pool_key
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
  local as_json = pool:with { rows = "json" }
  return {
    fetch = function(sql, ...)
      return pool:query(sql, ...)
    end,
    json = function(sql, ...)
      return as_json:query(sql, ...)
    end,
    update = function(id)
      return pool:transaction(function(tx)
        return assert(tx:query(accounts.TOUCH, id)).affected
      end)
    end,
  }
end

-- As pgmoon's README and Lapis have it: a new object for each request, and keepalive afterwards.
local function on_pgmoon(pgmoon, choice)
  local options = choice.options
  -- pgmoon binds a number as numeric, which would not use the index without a cast.
  local placeholder, texts = choice.extended and "%0::integer" or "%%s", {}
  for _, sql in ipairs { accounts.ONE, accounts.RANGE, accounts.TOUCH, accounts.FIND } do
    texts[sql] = sql:gsub("%$%d", placeholder)
  end
  local function query(pg, sql, ...)
    if choice.extended then
      return pg:query(texts[sql], ...)
    end
    local first, last = ...
    return pg:query(texts[sql]:format(pg:escape_literal(first), last and pg:escape_literal(last)))
  end
  local function fetch(sql, ...)
    local pg = pgmoon.new(options)
    assert(pg:connect())
    local rows, message = query(pg, sql, ...)
    assert(pg:keepalive())
    return rows, message
  end
  local turns = choice.most_at_once and assert(require("ngx.semaphore").new(choice.most_at_once))
  return {
    fetch = fetch,
    json = function(sql, ...)
      return cjson.encode((assert(fetch(sql, ...))))
    end,
    update = function(id)
      assert(not turns or turns:wait(30))
      local pg = pgmoon.new(options)
      assert(pg:connect())
      assert(pg:query "BEGIN")
      local affected = assert(query(pg, accounts.TOUCH, id)).affected_rows
      assert(pg:query "COMMIT")
      assert(pg:keepalive())
      if turns then
        turns:post(1)
      end
      return affected
    end,
  }
end

function drivers.pgmoon(choice)
  return on_pgmoon(require "pgmoon", choice)
end

function drivers.adapter(choice)
  return on_pgmoon(require "cistern.pgmoon", choice)
end

---Chooses the driver. The body is JSON: driver, options, rows, and a key; a new key makes a new cistern pool.
function app.use()
  ngx.req.read_body()
  local choice = cjson.decode(ngx.req.get_body_data())
  rows_wanted = choice.rows
  driver = drivers[choice.driver](choice)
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

-- `work` gives the reply if its answer was right.
local function handler(work)
  return function()
    running = running + 1
    local reply, message = work(math.random(ROWS - rows_wanted + 1), rows_wanted)
    running = running - 1
    if not reply then
      wrong = wrong + 1
      error(message or "a wrong answer")
    end
    served = served + 1
    ngx.header.content_length = #reply
    ngx.print(reply)
  end
end

app.lookup = handler(function(first, count)
  local rows, message
  if count == 1 then
    rows, message = driver.fetch(accounts.ONE, first)
  else
    rows, message = driver.fetch(accounts.RANGE, first, first + count - 1)
  end
  return rows and is_right(rows, first, count) and "ok\n", message
end)

app.find = handler(function(id)
  local rows, message = driver.fetch(accounts.FIND, id)
  return rows and is_right(rows, id, 1) and "ok\n", message
end)

-- Decoding costs more than either side's work, so it is for a sample. Every page's length and last row are checked.
app.page = handler(function(first, count)
  local last = first + count - 1
  local text, message = driver.json(accounts.RANGE, first, last)
  local is_whole = text and #text > 100 * count and text:find('"id":' .. last, -130, true)
  return is_whole and (math.random(CHECKED_PAGES) > 1 or is_right(cjson.decode(text), first, count)) and text,
    message
end)

app.update = handler(function(id)
  local affected, message = driver.update(id)
  return affected == 1 and "ok\n", message
end)

function app.figures()
  ngx.update_time()
  local busy = pool and pool:stats().busy
  ngx.print(cjson.encode { served = served, wrong = wrong, running = running, busy = busy, at = ngx.now() })
end

return app
