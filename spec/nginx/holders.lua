-- Runs in nginx. Ways to be holding something when the end comes. Each calls `finish` last, if it gets that far.

local ngx = rawget(_G, "ngx")
local pool = require("cistern").get "shop"
local holders = {}

function holders.query()
  pool:query "insert into notes select count(*) from gate"
end

function holders.statement()
  pool:transaction(function(conn)
    assert(conn:query "insert into notes values (1)")
    conn:query "select from gate"
  end)
end

function holders.transaction(finish)
  pool:transaction(function(conn)
    assert(conn:query "insert into notes values (1)")
    finish()
  end)
end

function holders.lease(finish)
  local conn = assert(pool:acquire())
  assert(conn:query "begin")
  assert(conn:query "insert into notes values (1)")
  finish()
end

function holders.linger()
  ngx.sleep(60)
end

function holders.nested_query()
  coroutine.wrap(holders.query)()
end

function holders.nested_statement()
  coroutine.wrap(function()
    assert(coroutine.resume(coroutine.create(holders.statement)))
  end)()
end

function holders.iterator()
  for _ in
    coroutine.wrap(function()
      for row in pool:stream "select from gate" do
        coroutine.yield(row)
      end
    end)
  do
  end
end

function holders.nested_sleep()
  coroutine.wrap(holders.transaction)(function()
    require("cistern").sleep(60)
  end)
end

return holders
