-- Answers one HTTP request on a session of nginx's stream block, whose pools no http block can see.
local http = require "cistern.monitor.http"

local LONGEST_HEAD = 16384
local PATIENCE_MS = 10000

local ngx = rawget(_G, "ngx")

local function read_head(socket)
  local next_piece = socket:receiveuntil "\r\n\r\n"
  local head = next_piece(LONGEST_HEAD)
  -- The second read takes the blank line.
  return head and #head < LONGEST_HEAD and not next_piece(1) and head or nil
end

local function read_request(socket)
  local method, path, lines = (read_head(socket) or ""):match "^(%u+) (%S+) HTTP/1%.[01](.*)$"
  if not method then
    return nil
  end
  local headers = {}
  for name, value in lines:gmatch "\r\n([%w-]+):[ \t]*([^\r]*)" do
    headers[name:lower()] = value
  end
  local length = tonumber((headers["content-length"] or "0"):match "^%d+$")
  if not length or headers["transfer-encoding"] then
    return nil
  end
  local body = length == 0 and "" or length <= http.LONGEST_INPUT and socket:receive(length)
  if not body and length <= http.LONGEST_INPUT then
    return nil
  end
  return {
    method = method,
    path = path,
    headers = headers,
    body = function()
      return body or nil
    end,
    address = ngx.var.remote_addr,
  }
end

---@param route? string
return function(route)
  local socket = assert(ngx.req.socket(true))
  socket:settimeout(PATIENCE_MS)
  local request = read_request(socket)
  local code, headers, body
  if request then
    request.route = route
    code, headers, body = http.handle(request)
  else
    code, headers, body = 400, {}, "expected an HTTP/1 request, with a Content-Length for any body\n"
  end
  local lines = { ("HTTP/1.1 %d "):format(code), "Connection: close", "Content-Length: " .. #body }
  for name, value in pairs(headers) do
    lines[#lines + 1] = name .. ": " .. value
  end
  socket:send { table.concat(lines, "\r\n"), "\r\n\r\n", request and request.method == "HEAD" and "" or body }
end
