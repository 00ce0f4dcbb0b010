-- Processes that are members of one budget, and a watch on how many connections they hold between them.

local files = require "spec.support.files"
local process = require "spec.support.process"

local fleet = {}

-- Runs as many callers as its control file says, and exits without closing its pool when that says "exit".
local MEMBER = [[
local cistern, cqueues, files = require "cistern", require "cqueues", require "spec.support.files"
local url, name, budget, total, max, control = arg[1], arg[2], arg[3], tonumber(arg[4]), tonumber(arg[5]), arg[6]
local pool = assert(cistern.pool {
  url = url, name = name, max = max, acquire_timeout = 30, budget = { name = budget, total = total },
  query_timeout = false,
})
local loop, wanted, running = cqueues.new(), 0, 0
local function caller()
  while running <= wanted do
    local rows, message = pool:query("select pg_sleep($1)", arg[7])
    if not rows then
      io.stderr:write(message, "\n")
    end
  end
  running = running - 1
end
loop:wrap(function()
  while true do
    local order = files.read(control)
    wanted = order == "exit" and 0 or tonumber(order) or wanted
    if order == "exit" and running == 0 then
      os.exit(0)
    end
    while running < wanted do
      running = running + 1
      loop:wrap(caller)
    end
    cqueues.sleep(0.05)
  end
end)
assert(loop:loop())
]]

--- A renewal as version 1 sent it, for a member with a claim of 2. It takes the budget and the backends.
fleet.RENEW_V1 =
  "select granted from cistern.renew_v1($1, 1, 'host', 1, 'version 1', 2, 2, 2, 2, 2, 9, 0, 0, $2, '10 s', '1 h')"

local Member = {}
Member.__index = Member

--- Options: budget, total, max (20), callers (0), sleep (0.1 s a query), url. The member has `child`, a process.
function fleet.member(database, name, options)
  local control = process.file("control", tostring(options.callers or 0))
  local child = process.spawn(process.lua {
    source = MEMBER,
    stop_signal = "KILL",
    options.url or database.url,
    name,
    options.budget,
    options.total,
    options.max or 20,
    control,
    options.sleep or 0.1,
  })
  return setmetatable({ database = database, name = name, control = control, child = child }, Member)
end

--- A number of callers, or "exit".
function Member:order(what)
  files.write(self.control, tostring(what))
end

--- SQL that holds for the sessions of pools whose names match a regular expression.
function fleet.named(pattern)
  return ("application_name ~ '(^|[^a-z0-9-])(%s)$'"):format(pattern)
end

function Member:sessions(condition)
  return self.database:sessions(("%s and %s"):format(fleet.named(self.name), condition or "true"))
end

--- Counts the sessions of the pools that match, on a connection of its own. `look()` returns how many there are
--- and how many are running a caller's statement; `most` and `most_at_work` are the highest of each so far.
--- `most_shared` is the latter without the pools that have just one at work, as a member may while it joins.
function fleet.watch(database, pattern)
  local session, watch = database:connect(), { most = 0, most_shared = 0, most_at_work = 0 }
  local sql = ([[
    select coalesce(sum(held), 0) as held, coalesce(sum(busy), 0) as busy,
      coalesce(sum(busy) filter (where busy > 1), 0) as shared
    from (select count(*) as held, count(*) filter (where wait_event = 'PgSleep') as busy from pg_stat_activity
          where datname = current_database() and %s group by application_name) as pools]]):format(
    fleet.named(pattern)
  )
  function watch.look()
    local row = session:sql(sql)[1]
    watch.most = math.max(watch.most, tonumber(row.held))
    watch.most_shared = math.max(watch.most_shared, tonumber(row.shared))
    watch.most_at_work = math.max(watch.most_at_work, tonumber(row.busy))
    return tonumber(row.held), tonumber(row.busy)
  end
  function watch.keep(seconds)
    local ends = process.now() + seconds
    while process.now() < ends do
      watch.look()
      process.sleep(0.01)
    end
  end
  return watch
end

return fleet
