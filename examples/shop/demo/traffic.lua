-- The night's requests: a quiet evening, and a step at midnight. The same seed gives every run the same ones.
local cjson = require "cjson"

local traffic = {}

local ITEMS, SALE_ITEMS = 1000, 3

local function order(first, last)
  local item, quantity = math.random(first, last), math.random(3)
  return {
    method = "POST",
    path = "/checkout",
    body = ("item=%d&quantity=%d"):format(item, quantity),
    item = item,
    quantity = quantity,
  }
end

local function is_that_order(request, body)
  local placed = cjson.decode(body).order
  return placed.item_id == request.item and placed.quantity == request.quantity
end

---@class demo.Kind
---@field name string
---@field evening number requests a second before midnight
---@field sale number and from midnight on
---@field request fun(): table
---@field is_right fun(request: table, body: string): boolean

---@type demo.Kind[]
traffic.KINDS = {
  {
    name = "browsing",
    evening = 15,
    sale = 300,
    request = function()
      local item = math.random(ITEMS)
      return { path = "/items?from=" .. item, item = item }
    end,
    is_right = function(request, body)
      return cjson.decode(body).items[1].id == request.item
    end,
  },
  {
    name = "ordinary orders",
    evening = 1.5,
    sale = 30,
    request = function()
      return order(SALE_ITEMS + 1, ITEMS)
    end,
    is_right = is_that_order,
  },
  {
    name = "flash sale",
    evening = 0,
    sale = 250,
    request = function()
      return order(1, SALE_ITEMS)
    end,
    is_right = is_that_order,
  },
  {
    name = "reports",
    evening = 0.2,
    sale = 2,
    request = function()
      return { path = "/report?days=1" }
    end,
    is_right = function(_, body)
      return body:find "</table>" ~= nil
    end,
  },
}

---The streams for bench.harness.load. Each request has its `kind`, and from midnight on it is in that group.
---@param midnight number seconds from the start
---@return load.Stream[]
function traffic.streams(midnight)
  local streams = {}
  for index, kind in ipairs(traffic.KINDS) do
    streams[index] = {
      rate = function(elapsed)
        return elapsed < midnight and kind.evening or kind.sale
      end,
      request = function(_, elapsed)
        local request = kind.request()
        request.kind, request.group = kind, elapsed >= midnight and kind.name or nil
        return request
      end,
    }
  end
  return streams
end

return traffic
