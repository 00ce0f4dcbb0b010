-- What a read, a write and a transaction cost a lone client, against another checkout of cistern, built in
-- BASELINE_DIR.
local bench = require "bench.harness"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local BASELINE = os.getenv "BASELINE_DIR"

local database = bench.postgres()
database:sql [[create table stock as select id, 0 as n from generate_series(1, 10000) id;
  alter table stock add primary key (id); create table orders (item int); analyze]]

local function side(name, url, job, directory)
  local env = directory
    and {
      LUA_PATH = ("%s/lua/?.lua;%s/lua/?/init.lua;%s"):format(directory, directory, paths.lua_path),
      LUA_CPATH = directory .. "/build/lua5.4/?.so;;",
    }
  return {
    name = name,
    skip = directory == false and "BASELINE_DIR names no other checkout",
    run = function(seconds)
      return bench.measure(process.lua { bench.sources .. "writes.lua", url, job, seconds, env = env or nil })
    end,
  }
end

for _, place in ipairs {
  { "on loopback", database.url },
  { "1 ms away", proxy.start(database, { round_trip = 0.001 }).url },
} do
  for _, job in ipairs { "read", "write", "transaction" } do
    local results = bench.compare {
      title = ("A %s, %s"):format(job, place[1]),
      unit = job .. "s",
      seconds = 1,
      side("cistern", place[2], job),
      side("baseline", place[2], job, BASELINE or false),
    }
    bench.ratio(results.cistern, results.baseline)
  end
end
