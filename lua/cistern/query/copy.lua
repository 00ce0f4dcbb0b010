-- COPY in and out, a piece at a time.
local core = require "cistern.core"
local params = require "cistern.values.params"
local request = require "cistern.query.request"
local tables = require "cistern.base.tables"

local PIECE_BYTES = 128 * 1024
local verbs, shapes = core.verbs, core.shapes

local copy = {}

local function iterate(data)
  if type(data) == "function" then
    return data
  end
  local pieces, index = type(data) == "table" and data or { data }, 0
  local last = tables.last_index(pieces)
  return function()
    index = index + 1
    if pieces[index] == nil and index < last then
      return nil, ("the list has no piece %d"):format(index)
    end
    return pieces[index]
  end
end

local function send_all(conn, next_piece)
  local pieces, bytes = {}, 0
  repeat
    local piece, problem = next_piece()
    if piece == nil and problem ~= nil then
      return nil, "the COPY's data failed: " .. tostring(problem), "cancelled", { outcome = "rolled_back" }
    elseif piece ~= nil and type(piece) ~= "string" then
      error("COPY data must be strings, not a " .. type(piece), 0)
    end
    pieces[#pieces + 1], bytes = piece, bytes + #(piece or "")
    if bytes >= PIECE_BYTES or not piece and bytes > 0 then
      local data = table.concat(pieces)
      for from = 1, #data, PIECE_BYTES * 8 do
        local part = params.bytea(data:sub(from, from + PIECE_BYTES * 8 - 1))
        local ok, message, code, details = request.run(conn, verbs.put, shapes.total, nil, part)
        if not ok then
          return nil, message, code, details
        end
      end
      pieces, bytes = {}, 0
    end
  until not piece
  return true
end

local function is_open(conn)
  return core.lease_state(conn.target) == "busy"
end

---@param conn cistern.Connection
---@param sql string
---@param data string|string[]|fun(): string?, string?
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
function copy.into(conn, sql, data)
  local affected, message, code, details = request.run(conn, verbs.copy_in, shapes.total, sql)
  if not affected then
    return nil, message, code, details
  end
  local returned, sent
  returned, sent, message, code, details = pcall(send_all, conn, iterate(data))
  if returned and sent then
    affected, message, code, details = request.run(conn, verbs.put_end, shapes.total)
    return affected and request.summary { affected = affected }, message, code, details
  elseif is_open(conn) then
    request.run(conn, verbs.put_end, shapes.total, "the client gave up")
  end
  if not returned then
    error(sent, 0)
  end
  -- The COPY's end was never sent.
  details.outcome = "rolled_back"
  return nil, message, code, details
end

local function receive_all(conn, sql, sink)
  local data, affected, code, details = request.run(conn, verbs.copy_out, shapes.copied, sql)
  while data do
    local has_more, taken, problem = request.has_more(conn), nil, nil
    if data ~= "" then
      taken, problem = sink(data)
    end
    if taken == false or taken == nil and problem ~= nil then
      local cause = problem == nil and "" or ": " .. tostring(problem)
      return nil, "the COPY was stopped by its receiver" .. cause, "cancelled", { outcome = "unknown" }
    end
    local total = affected
    if not has_more then
      return request.summary { affected = total }
    end
    data, affected, code, details = request.fetch(conn, shapes.copied)
    affected = data and total + affected or affected
  end
  return nil, affected, code, details
end

---@param conn cistern.Connection
---@param sql string
---@param sink fun(data: string): any, any given whole rows; false, or nil and an error, stops the COPY
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
function copy.out(conn, sql, sink)
  ---@type boolean, any, any, any, any
  local returned, result, message, code, details = pcall(receive_all, conn, sql, sink)
  local stopped = not returned or code == "cancelled"
  -- Releasing cancels the rest. A connection that its holder keeps has to be read to the end.
  local reading = stopped and not (conn.transient and conn.depth == 0)
  while reading and is_open(conn) do
    reading = request.fetch(conn, shapes.total)
  end
  if not returned then
    error(result, 0)
  end
  return result, message, code, details
end

return copy
