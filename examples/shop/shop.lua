-- A small shop: a catalogue to browse, a checkout, and a sales report.
local cistern = require "cistern"
local cjson = require "cjson"
local monitor = require "cistern.monitor"
local orders = require "orders"

local shop = {}

local PAGE_SIZE = 20
local MAX_ID = 2 ^ 31 - 1
local MAX_QUANTITY = 10
local MAX_DAYS = 366
local REPORT_TIMEOUT = 10

-- With these codes the pool turned the request away, so the same request may work a little later.
local REFUSED = { overloaded = true, timeout = true, unavailable = true, closed = true, pending = true }

local function reply(status, body)
  local text = cjson.encode(body) .. "\n"
  ngx.status = status
  ngx.header["Content-Type"] = "application/json"
  ngx.header["Content-Length"] = #text
  ngx.print(text)
end

local function reply_failure(message, code, details)
  if REFUSED[code] then
    ngx.header["Retry-After"] = math.max(1, math.ceil(details and details.retry_after or 1))
    return reply(503, { error = "the shop is busy; try again shortly", code = code })
  end
  ngx.log(ngx.ERR, "shop: ", message)
  return reply(500, { error = "something went wrong", code = code })
end

local function whole_number(text, highest)
  local number = type(text) == "string" and tonumber(text:match("^%d+$") or "")
  return number and number >= 1 and number <= highest and number or nil
end

---Makes the pool, and the threads that render reports.
---Call it from init_by_lua; each worker then gets connections of its own.
---@param overrides table? pool options that replace the ones below; `policy = false` means none
function shop.init(overrides)
  assert(monitor.configure { token = os.getenv("CISTERN_TOKEN") })
  local options = {
    name = "shop",
    url = os.getenv("DATABASE_URL"),
    min = 4,
    max = 24,
    limit = 40,
    policy = "festival.lua",
    acquire_timeout = "1s",
    query_timeout = "5s",
  }
  for name, value in pairs(overrides or {}) do
    options[name] = value or nil
  end
  assert(cistern.workers { name = "reports", max = 8, queue = 20 })
  return assert(cistern.pool(options))
end

---GET /items?from=1
function shop.browse()
  local from = whole_number(ngx.var.arg_from or "1", MAX_ID)
  if not from then
    return reply(400, { error = "from must be an item's id" })
  end
  local sql = "select id, name, price, in_stock from catalogue where id >= $1 order by id limit $2"
  local items, message, code, details = cistern.get("shop"):query(sql, from, PAGE_SIZE)
  if not items then
    return reply_failure(message, code, details)
  elseif #items == 0 then
    return reply(404, { error = "there are no more items" })
  end
  return reply(200, { items = items })
end

---POST /checkout with the form item=42&quantity=2
function shop.checkout()
  if ngx.req.get_method() ~= "POST" then
    ngx.header["Allow"] = "POST"
    return reply(405, { error = "use POST" })
  end
  ngx.req.read_body()
  local form = ngx.req.get_post_args() or {}
  local item, quantity = whole_number(form.item, MAX_ID), whole_number(form.quantity or "1", MAX_QUANTITY)
  if not item then
    return reply(400, { error = "item must be an item's id" })
  elseif not quantity then
    return reply(400, { error = "quantity must be from 1 to " .. MAX_QUANTITY })
  end

  local order, message, code, details = orders.place(cistern.get("shop"), item, quantity)
  if code == "unexpected_rows" then
    return reply(409, { error = "that item is not in stock" })
  elseif not order then
    return reply_failure(message, code, details)
  end
  return reply(201, { order = order })
end

---GET /report?days=30
function shop.report()
  local days = whole_number(ngx.var.arg_days or "30", MAX_DAYS)
  if not days then
    return reply(400, { error = "days must be from 1 to " .. MAX_DAYS })
  end
  local workers, page = cistern.workers.get("reports"), nil
  local future, message, code, details = workers:submit("reports", "sales", cistern.get("shop"), days)
  if future then
    page, message, code, details = future:wait(REPORT_TIMEOUT)
    -- If it is still queued, nobody is left to read it.
    future:cancel()
  end
  if not page then
    return reply_failure(message, code, details)
  end
  ngx.header["Content-Type"] = "text/html; charset=utf-8"
  ngx.print(page)
end

return shop
