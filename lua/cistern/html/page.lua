-- The parts of a report's page, around its plots. The page has no script and fetches nothing.

local html = require "cistern.html"
local plot = require "cistern.html.plot"

local escape = html.escape

local page = {}

---@param text string
---@param class string
---@return string
function page.paragraph(text, class)
  return ('<p class="%s">%s</p>'):format(class, escape(text))
end

---@param title string
---@param hint string
---@return string
function page.heading(title, hint)
  return ("<h2>%s</h2>\n%s"):format(escape(title), page.paragraph(hint, "hint"))
end

---@param facts string[][] pairs of a label and a text
---@return string
function page.facts(facts)
  local parts = {}
  for i, pair in ipairs(facts) do
    parts[i] = ("<dt>%s</dt><dd>%s</dd>"):format(escape(pair[1]), escape(pair[2]))
  end
  return "<dl>" .. table.concat(parts, "\n") .. "</dl>"
end

---@param rows string[][] the first is the header
---@param class string such as "figures", "events" or "plain"
---@param links? table<integer, string> for some rows, the id of the element that their last cell leads to
---@return string
function page.table(rows, class, links)
  local lines = {}
  for r, row in ipairs(rows) do
    local cells = {}
    for c, cell in ipairs(row) do
      local link = c == #row and links and links[r]
      local content = link and ('<a href="#%s">%s</a>'):format(escape(link), escape(cell)) or escape(cell)
      cells[c] = r == 1 and ("<th>%s</th>"):format(content)
        or ('<td data-label="%s">%s</td>'):format(escape(rows[1][c]), content)
    end
    lines[r] = "<tr>" .. table.concat(cells) .. "</tr>"
  end
  local frame =
    '<div class="table" tabindex="0"><table class="%s"><thead>%s</thead><tbody>\n%s\n</tbody></table></div>'
  return frame:format(class, lines[1], table.concat(lines, "\n", 2))
end

---@param title string
---@param parts string[] HTML
---@param style? string more CSS
---@return string
function page.document(title, parts, style)
  return table.concat({
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
    '<meta name="viewport" content="width=device-width, initial-scale=1">',
    ("<title>%s</title>"):format(escape(title)),
    "<style>\n" .. plot.style() .. html.read "html/page.css" .. (style or "") .. "</style></head><body>",
    ("<h1>%s</h1>"):format(escape(title)),
    table.concat(parts, "\n"),
    "</body></html>\n",
  }, "\n")
end

return page
