-- Turns one request's SQL into what the load sends. The server wants a statement's parameters numbered from 1 with
-- no gap, so each statement gets numbers of its own. No value ever enters the text.

local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"

local throw = exceptions.throw

local workload = {}

local MOST_STATEMENTS = 256
local DEPTHS = { ["("] = 1, [")"] = -1 }

local function split(sql, range_count)
  local statements, pieces, ranges, numbers = {}, {}, {}, {}
  local position, depth = 1, 0
  repeat
    local kind, text, after = core.scan(sql, position)
    local piece = sql:sub(position, after - 1)
    depth = depth + (kind == "symbol" and DEPTHS[text] or 0)
    if kind == "parameter" then
      local range = tonumber(text:sub(2))
      if not range or range < 1 or range > range_count then
        throw("the SQL has %s, and --random is given %d time(s)", text, range_count)
      elseif not numbers[range] then
        ranges[#ranges + 1], numbers[range] = range, #ranges + 1
      end
      piece = ("%s$%d"):format(piece:sub(1, -#text - 1), numbers[range])
    end
    if kind == "end" or kind == "symbol" and text == ";" and depth == 0 then
      statements[#statements + 1] = pieces[1] and { sql = table.concat(pieces), ranges = ranges }
      pieces, ranges, numbers = {}, {}, {}
    else
      pieces[#pieces + 1] = piece
    end
    position = after
  until kind == "end"
  return statements
end

local function check_all_used(statements, range_count)
  local used = {}
  for _, statement in ipairs(statements) do
    for _, range in ipairs(statement.ranges) do
      used[range] = true
    end
  end
  for range = 1, range_count do
    if not used[range] then
      throw("--random is given %d time(s), and the SQL has no $%d", range_count, range)
    end
  end
end

-- A transaction that is left open would be rolled back after each request, and measured without its commit.
local function check_ends(effects)
  local is_open = false
  for _, effect in ipairs(effects) do
    is_open = effect.begins or is_open and not (effect.commits or effect.rolls_back)
  end
  if is_open then
    throw "the SQL begins a transaction and does not end it"
  end
end

-- An atomic has a BEGIN and a COMMIT of its own.
local function atomic_steps(statements, effects)
  if not (effects[1].begins and effects[#effects].commits) then
    return statements
  end
  local _, _, after = core.scan(statements[1].sql, 1)
  local kind, word, later = core.scan(statements[1].sql, after)
  if
    kind ~= "end"
    and (word ~= "transaction" and word ~= "work" or core.scan(statements[1].sql, later) ~= "end")
  then
    throw "--atomic takes a plain BEGIN, or none"
  end
  table.remove(statements, 1)
  table.remove(statements)
  return statements[1] and statements or throw "the transaction is empty"
end

---Throws if the SQL and the ranges do not fit.
---@param sql string
---@param ranges {low: integer, high: integer}[] for $1, $2...
---@param atomic? boolean
---@return cistern.simulator.Workload
function workload.of(sql, ranges, atomic)
  local effects = core.scan_statements(sql)
  if #ranges == 0 and not atomic then
    return {
      mode = #effects > 1 and "script" or "query",
      statements = { { sql = sql, ranges = {} } },
      ranges = {},
    }
  end
  local statements = split(sql, #ranges)
  if #statements ~= #effects then
    throw "with --random or --atomic, the SQL cannot define a routine with BEGIN ATOMIC"
  elseif #statements > MOST_STATEMENTS then
    throw("with --random or --atomic, the SQL may have at most %d statements", MOST_STATEMENTS)
  end
  check_all_used(statements, #ranges)
  check_ends(effects)
  if atomic then
    return { mode = "atomic", statements = atomic_steps(statements, effects), ranges = ranges }
  end
  return { mode = #statements > 1 and "lease" or "query", statements = statements, ranges = ranges }
end

return workload
