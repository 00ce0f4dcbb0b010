-- What tracing costs a one-row lookup: a trace function that does nothing, and a traceparent comment.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local cistern = require "cistern"

local database = accounts.start()
local SQL = "select * from accounts where id = $1"

local function side(name, trace, comment)
  local pool = assert(cistern.pool { url = database.url, max = 1, trace = trace })
  return {
    name = name,
    run = function(seconds)
      return bench.repeated(seconds, function(n)
        local id = n % 1000 + 1
        return assert(pool:query(comment and SQL .. comment:format(n, n) or SQL, id))[1].id == id
      end)
    end,
  }
end

local off, on = side "no trace", side("a trace function", function() end)
local commented = side("a traceparent comment", nil, " /*traceparent='00-%032x-%016x-01'*/")
local results = bench.compare {
  title = "Tracing: one row, one connection",
  unit = "queries",
  rounds = 15,
  seconds = 1,
  off,
  on,
  commented,
}
bench.ratio(results[on.name], results[off.name])
bench.ratio(results[commented.name], results[off.name])
