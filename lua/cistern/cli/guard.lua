-- `cistern guard`: applies rules to a server's sessions, whoever opened them, and reports each breach once.

local cistern = require "cistern"
local cjson = require "cjson"
local cli = require "cistern.cli"
local judge = require "cistern.guard.judge"
local rules_file = require "cistern.guard.rules"
local server = require "cistern.guard.server"

local guard = {}

local SHORTEST_INTERVAL = 0.05

---@param parser table
function guard.define(parser)
  parser:argument("rules", "A Lua file that returns a list of rules."):argname "RULES.lua"
  parser:option("--url", "The server. By default DATABASE_URL, or else libpq's environment."):argname "URL"
  parser:option("--interval", "The time between looks.", "5s"):convert(cli.duration "--interval")
  parser:flag("--once", "Look once. The exit status is 1 if a rule is broken.")
  parser:flag("--dry-run", "Only report, whatever the rules say.")
  parser:flag("--json", "Write each line as a JSON object.")
end

local function quoted(text)
  return (cjson.encode(text):gsub("\\/", "/"))
end

local function write(watch, record)
  record.time = os.date "!%Y-%m-%dT%H:%M:%SZ"
  if watch.args.json then
    io.stdout:write(cjson.encode(record), "\n")
  elseif record.pid then
    io.stdout:write(
      ("%s %s: pid %d, user %s, application %s, address %s, database %s: %s (%s)\n"):format(
        record.time,
        record.action,
        record.pid,
        quoted(record.user),
        quoted(record.application),
        record.address,
        quoted(record.database),
        record.reason,
        record.rule
      )
    )
  else
    io.stdout:write(("%s %s: %s\n"):format(record.time, record.action, record.reason))
  end
  io.stdout:flush()
end

-- What was already true at the last look is not said again.
local function say(watch, key, record)
  if not watch.said[key] then
    write(watch, record)
  end
  watch.saying[key] = true
end

local function act(watch, finding)
  local session, rule = finding.session, finding.rule
  local action, reason = "violation", finding.reason
  if rule.on_violation == "terminate" and watch.args.dry_run then
    action = "would terminate"
  elseif rule.on_violation == "terminate" then
    local ended, problem = server.terminate(watch.pool, finding)
    if ended == false then
      return
    end
    action = ended and "terminated" or "cannot terminate"
    reason = ended and reason or reason .. "; " .. tostring(problem):gsub("%c+", " ")
  end
  if rule.log ~= false or action == "cannot terminate" then
    say(watch, table.concat({ session.pid, session.started, finding.broke, action }, " "), {
      action = action,
      pid = session.pid,
      user = session.user,
      application = session.application,
      address = session.address,
      database = session.database,
      state = session.state,
      rule = rule.name,
      broke = finding.broke,
      reason = reason,
    })
  end
end

-- Returns how many sessions break a rule, or nil, a message and a code.
local function patrol(watch)
  if not watch.checked then
    local checked, message, code = server.check_addresses(watch.pool, watch.rules)
    if not checked then
      return nil, message, code
    end
    watch.checked = true
  end
  local view, message = server.look(watch.pool, watch.rules)
  if not view then
    return nil, message
  end
  if view.hidden > 0 then
    say(watch, "hidden", {
      action = "warning",
      reason = ("%d sessions of other roles are hidden: grant pg_read_all_stats to the guard's role"):format(
        view.hidden
      ),
    })
  end
  local excess = view.used - math.floor(watch.rules.warn_at * view.room)
  if excess > 0 then
    say(watch, "level", {
      action = "warning",
      reason = ("%d of the server's %d connections are in use"):format(view.used, view.room),
    })
  end
  local findings = judge(watch.rules, view.sessions, excess)
  for _, finding in ipairs(findings) do
    act(watch, finding)
  end
  return #findings
end

---@param args table
---@return integer? status
---@return string? message
function guard.run(args)
  local rules, problem = rules_file.load(args.rules)
  if not rules then
    return nil, problem
  elseif args.interval < SHORTEST_INTERVAL then
    return nil, ("--interval must be at least %g s"):format(SHORTEST_INTERVAL)
  end
  -- It keeps its connection for good, since it is needed most when the server has none to give.
  local pool, cause = cistern.pool {
    name = "guard",
    url = args.url or os.getenv "DATABASE_URL",
    min = 1,
    max = 1,
    max_lifetime = false,
    query_timeout = 10,
    statement_cache = 0,
  }
  if not pool then
    return nil, cause
  end

  local watch = { args = args, rules = rules, pool = pool, saying = {} }
  while true do
    watch.said, watch.saying = watch.saying, {}
    local broken, message, code = patrol(watch)
    if args.once or code == "invalid" then
      pool:close()
      return broken and (broken > 0 and cli.CHECK_FAILED or cli.DONE), message
    elseif message then
      watch.saying = watch.said
      say(watch, "error", { action = "error", reason = message:gsub("%c+", " ") })
    end
    cistern.sleep(args.interval)
  end
end

return guard
