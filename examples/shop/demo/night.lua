-- One run of the night: a fresh shop in nginx, and the traffic against it.
local cjson = require "cjson"
local cqueues = require "cqueues"
local files = require "spec.support.files"
local http = require "bench.harness.http"
local interrupt = require "examples.shop.demo.interrupt"
local load = require "bench.harness.load"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local socket = require "socket"
local traffic = require "examples.shop.demo.traffic"

local SHOP = paths.root .. "/examples/shop/"
local PERIODS, EVENING_PERIODS = 12, 3
local PATIENCE = 1
local LOOK_EVERY = 0.25
local SALE_SECONDS = 7200 -- longer than any run

---@class demo.Run
---@field name string
---@field first_come boolean? whether requests are served in order of arrival
---@field transactions boolean? whether orders go without keys and `atomic`
---@field policy boolean?

---@class demo.Night
---@field seconds number
---@field midnight number seconds from the start
---@field port integer the same for every run, so that an open console follows them all
local Night = {}
Night.__index = Night

---@param seconds number how long each run lasts
---@return demo.Night
function Night.new(seconds)
  local midnight = seconds * EVENING_PERIODS / PERIODS
  return setmetatable({ seconds = seconds, midnight = midnight, port = process.free_port() }, Night)
end

function Night:start_shop(store, run)
  local inside = {
    first_come = run.first_come,
    transactions = run.transactions,
    options = { policy = false, acquire_timeout = PATIENCE, init_sql = store.init_sql, port = store.port },
  }
  return nginx.start {
    port = self.port,
    -- A user's own URL is inherited, which keeps its password off a command line.
    env = { DATABASE_URL = store.url ~= os.getenv "DATABASE_URL" and store.url or nil },
    lua_path = SHOP .. "?.lua",
    http = "lua_shared_dict cistern 4m;",
    init = ('require("demo.inside").init(%q)'):format(cjson.encode(inside)),
    init_worker = 'require("cistern").start()',
    server = files.read(SHOP .. "locations.conf"),
    locations = {
      ["/demo/ready"] = 'require("demo.inside").ready()',
      ["/demo/policy"] = 'require("demo.inside").use_policy()',
      ["/demo/look"] = 'require("demo.inside").look()',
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

local function replace(text, key, value)
  local changed, count = text:gsub(key .. ' = "[^"]+"', ('%s = "%s"'):format(key, value))
  return assert(count == 1 and changed, "festival.lua must have exactly one " .. key)
end

-- The shop's own policy, with its window moved to this run's midnight. A window opens on a whole second, so
-- this returns when the run has to start.
function Night:start_policy(server)
  local opens = math.ceil(socket.gettime() + self.midnight)
  local text = replace(files.read(SHOP .. "festival.lua"), "timezone", "UTC")
  text = replace(text, "from", os.date("!%Y-%m-%d %H:%M:%S", opens))
  text = replace(text, "to", os.date("!%Y-%m-%d %H:%M:%S", opens + SALE_SECONDS))
  files.write(server.prefix .. "/festival.lua", text)
  ask(server, "/demo/policy")
  process.sleep(math.max(0, opens - self.midnight - socket.gettime()))
end

---@class demo.Period what happened between two lines of the display
---@field starts number seconds after midnight
---@field seconds number
---@field answered table<string, integer> by kind
---@field served table<string, integer>
---@field slowest number the longest that a served page of browsing took
---@field open integer the most connections
---@field waiting integer the longest queue
---@field decisions table[]

local function new_period()
  return { answered = {}, served = {}, slowest = 0, open = 0, waiting = 0, decisions = {} }
end

local function count_answer(period, kind, served, latency)
  period.answered[kind.name] = (period.answered[kind.name] or 0) + 1
  period.served[kind.name] = (period.served[kind.name] or 0) + (served and 1 or 0)
  if served and kind.name == "browsing" then
    period.slowest = math.max(period.slowest, latency)
  end
end

local function look(server, period)
  local state = cjson.decode(ask(server, "/demo/look"))
  period.open, period.waiting = math.max(period.open, state.open), math.max(period.waiting, state.waiting)
  table.move(state.decisions, 1, #state.decisions, #period.decisions + 1, period.decisions)
  return state
end

---@class demo.Result: load.Result
---@field confirmed { orders: integer, units: integer } what shoppers were told that they had bought
---@field problem string? an error that nginx logged, a wrong answer or a failed policy

---@param store demo.Store
---@param run demo.Run
---@param show fun(period: demo.Period)
---@return demo.Result
function Night:play(store, run, show)
  local server = self:start_shop(store, run)
  local period, confirmed, wrong = new_period(), { orders = 0, units = 0 }, nil
  local options = traffic.streams(self.midnight)
  options.port, options.seconds, options.timeout = server.port, self.seconds, 30

  function options.on_response(request, response, latency)
    local status = response and response.status or "none"
    local served = response and status < 300
    count_answer(period, request.kind, served, latency)
    if served and request.quantity then
      confirmed.orders, confirmed.units = confirmed.orders + 1, confirmed.units + request.quantity
    end
    if not (status == 503 or served and request.kind.is_right(request, response.body)) then
      wrong = wrong or ("%s had a wrong answer, with the status %s"):format(request.path, status)
    end
  end

  function options.beside(started)
    local length = self.seconds / PERIODS
    local looks = math.ceil(length / LOOK_EVERY)
    for number = 1, PERIODS do
      for part = 1, looks do
        cqueues.sleep(math.max(0, started + (number - 1 + part / looks) * length - cqueues.monotime()))
        interrupt.check()
        look(server, period)
      end
      period.seconds, period.starts = length, (number - 1 - EVENING_PERIODS) * length
      show(period)
      period = new_period()
    end
  end

  ask(server, "/demo/ready")
  if run.policy then
    self:start_policy(server)
  end
  local result = load.run(options) --[[@as demo.Result]]
  result.confirmed = confirmed
  result.problem = server:problems()[1] or wrong or look(server, period).policy_error
  server:stop "QUIT"
  return result
end

return Night
