-- One replay of the day: a fresh shop in nginx with the pool under test, and the trace's arrivals.
local cjson = require "cjson"
local cqueues = require "cqueues"
local files = require "spec.support.files"
local interrupt = require "examples.shop.demo.interrupt"
local http = require "bench.harness.http"
local load = require "bench.harness.load"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local stats = require "bench.harness.stats"

local SHOP = paths.root .. "/examples/shop/"
local LOOKS_AN_HOUR = 12
local ITEMS = 1000
local CHECKOUT_SHARE = 0.1

-- The shop's own policy, unchanged, on a clock that runs as fast as the squeezed day.
local SQUEEZED_POLICY = [[
local festival = (function()
%s
end)()
local midnight, speed = %.17g, %.17g
return function(s)
  if s.params.started then
    s.time, s.interval = midnight + (s.time - s.params.started) * speed, s.interval * speed
    return festival(s)
  end
end
]]

local Day = {}
Day.__index = Day

---@param trace cistern.Trace a day, in even steps
---@param seconds number how long a replay lasts
---@param share number the part of the trace's rate that is sent
function Day.new(trace, seconds, share)
  return setmetatable(
    { trace = trace, seconds = seconds, share = share, speed = trace.duration / seconds },
    Day
  )
end

function Day:rate(elapsed)
  local spans = self.trace.spans
  return spans[math.min(#spans, 1 + math.floor(elapsed * self.speed / self.trace.step))].rate * self.share
end

local function visit()
  local item = math.random(ITEMS)
  if math.random() < CHECKOUT_SHARE then
    local quantity = math.random(3)
    return { method = "POST", path = "/checkout", body = ("item=%d&quantity=%d"):format(item, quantity) }
  end
  return { path = "/items?from=" .. item }
end

function Day:start_shop(store, options)
  -- nginx hides the environment from its workers, and a URL may count on PGPASSWORD and the like.
  local kept = { "env HOME;" }
  for name in ("\0" .. files.read "/proc/self/environ"):gmatch "%z(PG%u+)=" do
    kept[#kept + 1] = ("env %s;"):format(name)
  end
  options.init_sql = store.init_sql
  return nginx.start {
    env = { DATABASE_URL = store.url ~= os.getenv "DATABASE_URL" and store.url or nil },
    main = table.concat(kept, "\n"),
    lua_path = SHOP .. "?.lua",
    files = {
      ["festival.lua"] = SQUEEZED_POLICY:format(
        files.read(SHOP .. "festival.lua"),
        self.trace.start,
        self.speed
      ),
    },
    http = "lua_shared_dict cistern 4m;",
    init = ('require("demo.probe").init(%q)'):format(cjson.encode(options)),
    init_worker = 'require("cistern").start()',
    server = files.read(SHOP .. "locations.conf"),
    locations = {
      ["/demo/start"] = 'require("demo.probe").start_day()',
      ["/demo/look"] = 'require("demo.probe").look()',
    },
  }
end

local function ask(server, path)
  local response = http.fetch(server.port, { path = path }, 30)
  if not response or response.status ~= 200 then
    error(("the shop did not answer: %s\n%s"):format(response and response.body, server:log()), 0)
  end
  return response.body
end

local function look(server)
  return cjson.decode(ask(server, "/demo/look"))
end

local function new_hour(number)
  return {
    number = number,
    requests = 0,
    failed = 0,
    latencies = {},
    open = 0,
    max = 0,
    wait_p99 = 0,
    decisions = {},
  }
end

---Replays the day. `watcher.started(url)` is called first, and `watcher.hour(figures)` after each hour.
---@param options table for the pool
function Day:replay(store, options, watcher)
  local server = self:start_shop(store, options)
  local hour, hour_seconds = new_hour(0), 3600 / self.speed
  local peak, confirmed = 0, { orders = 0, units = 0 }
  watcher.started(server.url)
  ask(server, "/demo/start")
  local first, last = look(server), nil

  local function note(state, elapsed)
    peak, last = math.max(peak, state.open), state
    hour.open, hour.max = math.max(hour.open, state.open), math.max(hour.max, state.max)
    hour.wait_p99 = math.max(hour.wait_p99, state.wait_p99)
    for _, decision in ipairs(state.decisions) do
      decision.at = elapsed * self.speed
      hour.decisions[#hour.decisions + 1] = decision
    end
  end

  local result = load.run {
    port = server.port,
    seconds = self.seconds,
    rate = function(elapsed)
      return self:rate(elapsed)
    end,
    request = function()
      hour.requests = hour.requests + 1
      return visit()
    end,
    on_response = function(_, response, latency)
      if not response or response.status >= 300 then
        hour.failed = hour.failed + 1
        return
      end
      hour.latencies[#hour.latencies + 1] = latency
      if response.status == 201 then
        confirmed.orders = confirmed.orders + 1
        confirmed.units = confirmed.units + cjson.decode(response.body).order.quantity
      end
    end,
    beside = function(started)
      for number = 0, 23 do
        for part = 1, LOOKS_AN_HOUR do
          local due = started + (number + part / LOOKS_AN_HOUR) * hour_seconds
          cqueues.sleep(math.max(0, due - cqueues.monotime()))
          interrupt.check()
          note(look(server), (number + (part - 0.5) / LOOKS_AN_HOUR) * hour_seconds)
        end
        hour.rate, hour.p99 = hour.requests / hour_seconds, stats.quantile(hour.latencies, 0.99)
        watcher.hour(hour)
        hour = new_hour(number + 1)
      end
    end,
  }

  result.problems = server:problems()
  server:stop "QUIT"
  result.peak, result.confirmed, result.policy_errors = peak, confirmed, last.policy_errors
  result.connects = last.opened - first.opened
  result.connection_seconds = last.open_seconds - first.open_seconds
  return result
end

return Day
