-- The bank that the chaos run loads: nginx handlers that move money, and say exactly what they know.

local cistern = require "cistern"
local cjson = require "cjson"

local bank = {}

local LOCK = "select from accounts where id in ($1, $2) order by id for update"
local MOVE = "update accounts set balance = balance + $2 where id = $1"
local RECORD = "insert into transfers values ($1, $2, $3, $4) returning id"

local function in_transaction(pool, id, from, to, amount)
  return pool:transaction(function(conn)
    local rows, message, code, details = conn:query(LOCK, from, to)
    if rows then
      rows, message, code, details = conn:query(MOVE, from, -amount)
    end
    if rows then
      -- Time for a client to hang up, or a fault to strike, with half the money moved.
      ngx.sleep(0.002)
      rows, message, code, details = conn:query(MOVE, to, amount)
    end
    if rows then
      return conn:query(RECORD, id, from, to, amount)
    end
    return nil, message, code, details
  end)
end

local function in_one_statement(pool, ...)
  return pool:query("select transfer($1, $2, $3, $4) as id", ...)
end

function bank.transfer()
  local id, from, to, amount = ngx.var.args:match "(%d+),(%d+),(%d+),(%d+)"
  local move = tonumber(id) % 2 == 0 and in_transaction or in_one_statement
  local rows, _, code, details =
    move(cistern.get("bank"):with { deadline = 2 }, id, from, to, tonumber(amount))
  if rows then
    ngx.print("committed ", rows[1].id)
  else
    ngx.print(details.outcome == "unknown" and "unknown " or "failed ", id, " ", code)
  end
end

function bank.resize()
  assert(cistern.get("bank"):override { min = 1, max = tonumber(ngx.var.args), duration = 2 })
end

--- The pool's figures, and whether every connection that it may have can be leased and is clean.
function bank.inspect()
  local pool, held, clean = cistern.get "bank", {}, true
  local stats = pool:stats()
  assert(pool:override { min = 1, max = 4, duration = 5 })
  for i = 1, 4 do
    held[i] = pool:acquire()
    clean = clean and held[i] and held[i]:state() == "idle" and held[i]:query "select 1" ~= nil
  end
  for _, conn in pairs(held) do
    conn:release()
  end
  stats.clean = clean or false
  ngx.print(cjson.encode(stats))
end

function bank.collect()
  collectgarbage()
  collectgarbage()
end

return bank
