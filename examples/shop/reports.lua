-- Runs on the shop's worker threads, so that a long report never holds up nginx's other requests.
local reports = {}

local SALES = [[
  select items.id, name, sum(quantity) as units, sum(total) as revenue
  from orders join items on items.id = item_id
  where placed_at > now() - make_interval(days => $1)
  group by items.id
  order by revenue desc, items.id]]

local PAGE = [[
<!doctype html>
<meta charset="utf-8">
<title>Sales</title>
<h1>Sales of the last %d days</h1>
<table>
<tr><th>Item</th><th>Name</th><th>Units</th><th>Revenue</th></tr>
%s</table>
]]

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }

---The best-selling items, as a page of HTML.
---@param pool cistern.Pool the request's own pool, so the report counts against the same limits
---@param days integer
---@return string? page, string? message, string? code, table? details
function reports.sales(pool, days)
  local rows, message, code, details = pool:query(SALES, days)
  if not rows then
    return nil, message, code, details
  end
  local lines = {}
  for index, row in ipairs(rows) do
    local name = row.name:gsub("[&<>]", ENTITIES)
    lines[index] = ("<tr><td>%d</td><td>%s</td><td>%d</td><td>%s</td></tr>\n"):format(
      row.id,
      name,
      row.units,
      row.revenue
    )
  end
  return PAGE:format(days, table.concat(lines))
end

return reports
