-- Runs in nginx. try(name) records how an acquire, a query and a transaction each ended.

local outcomes = {}

local function describe(result, message, code)
  return result and "worked" or code .. ": " .. message
end

local function try(name)
  local pool = require("cistern").get "shop"
  local conn, message, code = pool:acquire()
  if conn then
    conn:release()
  end
  outcomes[name] = {
    describe(conn, message, code),
    describe(pool:query("insert into notes values ($1)", 1)),
    describe(pool:transaction(function(inner)
      return inner:query "insert into notes values (1)"
    end)),
  }
end

return { try = try, outcomes = outcomes }
