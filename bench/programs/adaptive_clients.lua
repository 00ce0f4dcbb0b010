-- One process of bench/cases/adaptive.lua: clients that work without pause through a timetable of steps.
local cistern = require "cistern"
local cqueues = require "cqueues"

local url, policy, clients, limit, start =
  arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4]), tonumber(arg[5])

local function new_pool(name, script)
  return assert(cistern.pool { name = name, url = url, limit = limit, acquire_timeout = 60, policy = script })
end

-- The clients move between the two, so that the policy keeps its state while a fixed size is measured.
local adaptive, fixed = new_pool("adaptive", policy), new_pool "fixed"
local pool

local WORK = {}

local function place_order(conn)
  local left = assert(conn:query("update stock set n = n - 1 where id = $1 returning n", 1))[1].n
  return assert(conn:query("insert into orders values ($1)", left)).affected == 1
end

function WORK.hot_row()
  return assert(pool:transaction(place_order))
end

function WORK.waiting()
  return #assert(pool:query("select pg_sleep($1)", 0.01)) == 1
end

function WORK.reads()
  local id = math.random(100000)
  return assert(pool:query("select price from items where id = $1", id))[1].price == id * 7
end

if os.getenv "ADAPTIVE_TRACE" then
  adaptive:on("resize", function(event)
    io.stderr:write(("%6.2f s: %s\n"):format(cistern.now() - start, event.reason))
  end)
end

local function sleep_until(time)
  cistern.sleep(math.max(0, time - cistern.now()))
end

local loop, work, done = cqueues.new(), nil, 0

local function start_clients()
  for _ = 1, clients do
    loop:wrap(function()
      while work do
        assert(work(), "a wrong answer")
        done = done + 1
      end
    end)
  end
end

loop:wrap(function()
  local time = start
  sleep_until(time)
  for step = 1, #arg - 5 do
    local name, size, warm_up, measure = arg[step + 5]:match "(.*):(.*):(.*):(.*)"
    size, work = tonumber(size), WORK[name]
    pool = size and fixed or adaptive
    assert(fixed:configure { min = math.min(size or 0, clients), max = size or 1 })
    if step == 1 then
      start_clients()
    end
    sleep_until(time + warm_up)
    local from, done_before, sizes = cistern.now(), done, 0
    for part = 1, 20 do
      sleep_until(time + warm_up + measure * part / 20)
      sizes = sizes + pool:stats().busy
    end
    print(("%d %f %f"):format(step, (done - done_before) / (cistern.now() - from), sizes / 20))
    time = time + warm_up + measure
  end
  work = nil
end)
assert(loop:loop())
assert(adaptive:close())
assert(fixed:close())
