-- One query at a time from a plain Lua 5.4 script, against other drivers. pgbench, in C, shows the limit.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local cistern = require "cistern"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = accounts.start()

-- `open` is given the module, and returns a function from an id to its row.
local function driver(name, module, open)
  local found, library = pcall(require, module)
  local look_up = found and open(library)
  return {
    name = name,
    skip = not found and "it is not installed",
    run = function(seconds)
      return bench.repeated(seconds, function()
        local id = math.random(accounts.ROWS)
        return tonumber(look_up(id).balance) == accounts.balance(id)
      end)
    end,
  }
end

local function open_cistern()
  local pool = assert(cistern.pool { url = database.url })
  return function(id)
    return assert(pool:query(accounts.ONE, id))[1]
  end
end

local function open_luadbi()
  local connection = assert(
    require("DBI").Connect("PostgreSQL", database.database, database.user, nil, database.host, database.port)
  )
  connection:autocommit(true)
  local statement = assert(connection:prepare(accounts.ONE))
  return function(id)
    assert(connection and statement:execute(id)) -- naming the connection keeps it from the collector
    return statement:fetch(true)
  end
end

local function open_luasql(luasql)
  local connection = assert(luasql.postgres():connect(database.url))
  local sql = accounts.ONE:gsub("%$1", "%%d")
  return function(id)
    local cursor = assert(connection:execute(sql:format(id)))
    local row = cursor:fetch({}, "a")
    cursor:close()
    return row
  end
end

local function run_pgbench(seconds)
  local script = ("\\set id random(1, %d)\n%s;\n"):format(accounts.ROWS, accounts.ONE:gsub("%$1", ":id"))
  local output = process.check {
    postgres.program "pgbench",
    "--no-vacuum",
    "--protocol=prepared",
    "--client=1",
    "--time=" .. math.ceil(seconds),
    "--file=" .. process.file("lookup.sql", script),
    database.url,
  }
  local count = tonumber(output:match "actually processed: (%d+)")
  return {
    count = count,
    seconds = count / output:match "tps = ([%d.]+)",
    wrong = tonumber(output:match "failed transactions: (%d+)"),
  }
end

local results = bench.compare {
  title = "Lua 5.4, one query at a time",
  unit = "queries",
  seconds = 1,
  rounds = 7,
  driver("cistern", "cistern", open_cistern),
  driver("LuaDBI, prepared", "dbd.postgresql", open_luadbi),
  driver("LuaSQL", "luasql.postgres", open_luasql),
  { name = "pgbench, prepared", run = run_pgbench },
}
for _, peer in ipairs { "LuaDBI, prepared", "LuaSQL", "pgbench, prepared" } do
  bench.ratio(results.cistern, results[peer])
end

-- LuaDBI talks to the server when it is collected, so that must happen while there is one.
collectgarbage()
