-- The sides of the nginx benchmarks: one worker each, running programs/lookup_app.lua with cistern or pgmoon.
local bench = require "bench.harness"
local cjson = require "cjson"
local nginx = require "spec.support.nginx"
local pgbouncer = require "spec.support.pgbouncer"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"

local lookups = {}

local PGMOON_PATH = (os.getenv "PGMOON_DIR" and os.getenv "PGMOON_DIR" .. "/?.lua;" or "")
  .. package.path:gsub("/5%.4/", "/5.1/")
  .. ";"
  .. package.path
local NO_PGMOON = not package.searchpath("pgmoon", PGMOON_PATH)
  and "pgmoon is not on the Lua path or in PGMOON_DIR"

lookups.PGMOON_PATH, lookups.NO_PGMOON = PGMOON_PATH, NO_PGMOON

---@param options { files: table<string, string>?, monitored: boolean? }? the files are for nginx's prefix
function lookups.start_server(options)
  options = options or {}
  return nginx.start {
    lua_path = PGMOON_PATH,
    files = options.files,
    http = "keepalive_requests 1000000000;"
      .. (options.monitored == false and "" or "lua_shared_dict cistern 4m;"),
    server = 'location /cistern/ { content_by_lua_block { require("cistern.monitor").serve() } }',
    init = 'require "cistern"; require "bench.programs.lookup_app"',
    init_worker = 'require("cistern").start()',
    locations = {
      ["/use"] = 'require("bench.programs.lookup_app").use()',
      ["/lookup"] = 'require("bench.programs.lookup_app").lookup()',
      ["/find"] = 'require("bench.programs.lookup_app").find()',
      ["/page"] = 'require("bench.programs.lookup_app").page()',
      ["/update"] = 'require("bench.programs.lookup_app").update()',
      ["/figures"] = 'require("bench.programs.lookup_app").figures()',
    },
  }
end

function lookups.use(server, choice)
  server:text("/use", { method = "POST", body = cjson.encode(choice), timeout = 60 })
end

---Waits for the requests that wrk left behind, which would otherwise slow the next run.
local function drain(server)
  while server:json("/figures").running > 0 do
    process.sleep(0.01)
  end
end

local function side(name, work, settings, choose)
  local server = lookups.start_server()
  return {
    name = name,
    settings = settings,
    run = function(seconds, setting)
      local choice = choose(setting)
      choice.rows = work.rows
      lookups.use(server, choice)
      local run = bench.wrk(server, work.path or "/lookup", { clients = work.clients, seconds = seconds })
      assert(run.wrong == 0, server:problems()[1])
      drain(server)
      return run
    end,
  }
end

---@class bench.Work
---@field clients integer
---@field rows integer
---@field is_capped boolean? pgmoon's updates wait at a semaphore, since nginx's `backlog` lets callers pass `pool_size`
---@field path string? which of the program's handlers, if not "/lookup"

---@param work bench.Work
---@param sizes integer[]? pool sizes to try; without them, cistern's defaults
---@param more table? of its options
---@return bench.Side
function lookups.cistern(name, database, work, sizes, more)
  return side(name, work, sizes and bench.pool_sizes(sizes), function(setting)
    local size = setting and setting.size
    return {
      driver = "cistern",
      options = tables.merge({ url = database.url, min = size, max = size }, more or {}),
    }
  end)
end

local function pgmoon_choice(database, size, extended)
  return {
    driver = "pgmoon",
    extended = extended,
    options = {
      host = database.host,
      port = database.port,
      user = database.user,
      database = database.database,
      pool_name = database.port .. ":" .. size,
      pool_size = size,
      backlog = 4096,
    },
  }
end

---Tries each size with values escaped into the text, and the middle size with bound parameters too.
---@param work bench.Work
---@param sizes integer[]
---@return bench.Side
function lookups.pgmoon(database, work, sizes)
  if NO_PGMOON then
    return { name = "pgmoon", skip = NO_PGMOON }
  end
  local middle = sizes[math.ceil(#sizes / 2)]
  local settings = bench.pool_sizes(sizes)
  table.insert(
    settings,
    1,
    { label = ("pool of %d, bound parameters"):format(middle), size = middle, extended = true }
  )
  return side("pgmoon", work, settings, function(setting)
    local choice = pgmoon_choice(database, setting.size, setting.extended)
    choice.most_at_once = work.is_capped and setting.size or nil
    return choice
  end)
end

---The same program as pgmoon's side, with values escaped into the text.
---@param work bench.Work
---@param size integer
---@return bench.Side
function lookups.adapter(database, work, size)
  return side("the adapter", work, nil, function()
    local choice = pgmoon_choice(database, size)
    choice.driver = "adapter"
    return choice
  end)
end

---PgBouncer is in transaction mode, and `sizes` are for its pool. pgmoon keeps four times as many to it.
---@param work bench.Work
---@param sizes integer[]
---@return bench.Side
function lookups.pgbouncer(database, work, sizes)
  local name, settings = "pgmoon behind PgBouncer", bench.pool_sizes(sizes)
  local skip = NO_PGMOON or not bench.has "pgbouncer" and "PgBouncer is not installed"
  if skip then
    return { name = name, skip = skip }
  end
  for _, setting in ipairs(settings) do
    setting.bouncer = pgbouncer.start(database, { default_pool_size = setting.size })
  end
  return side(name, work, settings, function(setting)
    return pgmoon_choice(setting.bouncer, setting.size * 4)
  end)
end

return lookups
