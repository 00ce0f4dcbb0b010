-- Placing an order, in a way that holds up when everyone wants the same item.
local orders = {}

local TAKE_STOCK = "update stock set units = units - $2 where item_id = $1 and units >= $2"
local WRITE_ORDER = [[
  insert into orders (item_id, quantity, total)
  select id, $2::integer, price * $2::integer from items where id = $1
  returning id, item_id, quantity, total]]

---Takes stock and writes the order, or does neither. Too little stock fails with the code `unexpected_rows`.
---@param pool cistern.Pool
---@param item integer
---@param quantity integer
---@return table? order, string? message, string? code, table? details
function orders.place(pool, item, quantity)
  -- With the key, one item's buyers wait in the pool and not on its row, so orders for other items pass them.
  -- With `atomic`, the row is never locked across a round trip, so it takes more orders a second.
  local results, message, code, details = pool:with({ key = "item " .. item }):atomic {
    { TAKE_STOCK, item, quantity, expect = 1 },
    { WRITE_ORDER, item, quantity },
  }
  if not results then
    return nil, message, code, details
  end
  return results[2][1]
end

return orders
