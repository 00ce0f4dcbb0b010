-- One statement over many rows of parameters, a slice at a time so that memory stays flat.
local core = require "cistern.core"
local params = require "cistern.values.params"
local request = require "cistern.query.request"
local tables = require "cistern.base.tables"

local SLICE_VALUES, SLICE_ROWS, SLICE_BYTES = 16384, 2048, 1024 * 1024
local MUTABLE = { [core.markers.array] = true, [core.markers.json] = true }

---@return fun(): any, any
local function iterate(rows)
  if type(rows) == "function" then
    return rows
  end
  local index, last = 0, tables.last_index(rows)
  return function()
    index = index + 1
    -- A hole must be refused as a row, not taken for the end.
    return rows[index] or index <= last or nil
  end
end

local function size(value)
  if type(value) == "table" then
    return type(value[1]) == "string" and #value[1] or 1024
  end
  return type(value) == "string" and #value or 0
end

local function failed_at(row, message, code, details)
  details.row = row
  return nil, row and ("row %d of the batch: %s"):format(row, message) or message, code, details
end

---Runs inside a transaction or a savepoint, which makes it all or nothing.
---@param conn cistern.Connection
---@param sql string
---@param rows any[][]|fun(): any[]?, string?
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
return function(conn, sql, rows)
  local next_row = iterate(rows)
  local values, held, count, bytes = {}, 0, 0, 0
  local done, affected = 0, 0
  repeat
    local row, problem = next_row()
    if row == nil and problem ~= nil or row ~= nil and type(row) ~= "table" then
      local message = row == nil and tostring(problem) or "a row must be a list of parameters"
      return failed_at(done + held + 1, message, "invalid", { outcome = "rolled_back" })
    end
    local row_width = row and (row.n or tables.last_index(row)) or -1
    if row and (type(row_width) ~= "number" or row_width < 0 or row_width % 1 ~= 0) then
      local message = "a row must be a list of parameters, and its n their number"
      return failed_at(done + held + 1, message, "invalid", { outcome = "rolled_back" })
    end
    local full = held == SLICE_ROWS or held * count >= SLICE_VALUES or bytes >= SLICE_BYTES
    -- A row of another width starts a slice, so that the server's refusal names it.
    if held > 0 and (full or row_width ~= count) then
      local slice, message, code, details =
        request.run(conn, core.verbs.batch, core.shapes.total, sql, values, held, count)
      if not slice then
        ---@cast details table
        return failed_at(details.row and done + details.row, message, code, details)
      end
      done, affected, held, bytes = done + held, affected + slice, 0, 0
    end
    if row then
      count = row_width
      for i = 1, count do
        local value = row[i]
        -- Written now, because an iterator may fill the same table again for its next row.
        if type(value) == "table" and MUTABLE[getmetatable(value)] then
          value, problem = params.encode(value)
          if problem then
            local message = ("parameter %d %s"):format(i, problem)
            return failed_at(done + held + 1, message, "invalid", { outcome = "rolled_back" })
          end
        end
        values[held * count + i] = value
        bytes = bytes + size(value)
      end
      held = held + 1
    end
  until not row
  return (request.summary { affected = affected, count = done })
end
