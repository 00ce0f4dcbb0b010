-- One kind of work from a plain script, on whichever build of cistern the Lua path leads to.
-- Usage: writes.lua URL JOB SECONDS
local bench = require "bench.harness"
local cistern = require "cistern"

local pool = assert(cistern.pool { url = arg[1], min = 1, max = 1 })
assert(pool:wait_ready(30))

local jobs = {}

local function read(source, id)
  return assert(source:query("select id, n from stock where id = $1", id))[1].id == id
end

local function write(source, id)
  return assert(source:query("update stock set n = n + $2 where id = $1", id, 1)).affected == 1
end

function jobs.read(id)
  return read(pool, id)
end

function jobs.write(id)
  return write(pool, id)
end

function jobs.transaction(id)
  return pool:transaction(function(conn)
    return read(conn, id)
      and write(conn, id)
      and conn:query("insert into orders values ($1)", id).affected == 1
  end)
end

local run = bench.repeated(tonumber(arg[3]), function(index)
  return jobs[arg[2]](index % 10000 + 1)
end)
print(
  ("count=%d seconds=%g cpu=%g wrong=%d p50=%g p99=%g"):format(
    run.count,
    run.seconds,
    run.cpu,
    run.wrong,
    run.p50,
    run.p99
  )
)
