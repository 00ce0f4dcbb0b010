-- `cistern guard`: applies rules to a server's sessions, whoever opened them, and reports each breach once.

local cistern = require "cistern"
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"
local flags = require "cistern.cli.flags"
local json = require "cistern.output.json"
local judge = require "cistern.guard.judge"
local load_rules = require "cistern.guard.rules"
local server = require "cistern.guard.server"

local try = exceptions.try

local guard = {}

---@param parser table
function guard.define(parser)
  parser:argument("rules", "A Lua file that returns a list of rules."):argname "RULES.lua"
  parser:option("--url", "The server. By default DATABASE_URL, or else libpq's environment."):argname "URL"
  flags
    .of(parser)
    .duration("--interval", "The time between looks.", 0.05, nil, "at least 0.05 s")
    :default "5s"
  parser:flag("--once", "Look once. The exit status is 1 if a rule is broken.")
  parser:flag("--dry-run", "Only report, whatever the rules say.")
  parser:flag("--json", "Write each line as a JSON object.")
end

local function write(run, record)
  record.time = dates.iso(os.time())
  if run.args.json then
    io.stdout:write(json.encode(record), "\n")
  elseif record.pid then
    io.stdout:write(
      ("%s %s: pid %d, user %s, application %s, address %s, database %s: %s (%s)\n"):format(
        record.time,
        record.action,
        record.pid,
        json.scalar(record.user),
        json.scalar(record.application),
        record.address,
        json.scalar(record.database),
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
local function say(run, key, record)
  if not run.said[key] then
    write(run, record)
  end
  run.saying[key] = true
end

local function act(run, finding)
  local session, rule = finding.session, finding.rule
  local action, reason = "violation", finding.reason
  if rule.on_violation == "terminate" and run.args.dry_run then
    action = "would terminate"
  elseif rule.on_violation == "terminate" then
    local ended, problem = server.terminate(run.pool, finding)
    if ended == false then
      return
    end
    action = ended and "terminated" or "cannot terminate"
    reason = ended and reason or reason .. "; " .. tostring(problem):gsub("%c+", " ")
  end
  if rule.log ~= false or action == "cannot terminate" then
    say(run, table.concat({ session.pid, session.started, finding.broke, action }, " "), {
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

-- Returns how many sessions break a rule.
local function look_and_act(run)
  if not run.checked then
    server.check_addresses(run.pool, run.rules)
    run.checked = true
  end
  local view = server.look(run.pool, run.rules)
  if view.hidden > 0 then
    say(run, "hidden", {
      action = "warning",
      reason = ("%d sessions of other roles are hidden: grant pg_read_all_stats to the guard's role"):format(
        view.hidden
      ),
    })
  end
  local excess = view.used - math.floor(run.rules.warn_at * view.room)
  if excess > 0 then
    say(run, "level", {
      action = "warning",
      reason = ("%d of the server's %d connections are in use"):format(view.used, view.room),
    })
  end
  local findings = judge(run.rules, view.sessions, excess)
  for _, finding in ipairs(findings) do
    act(run, finding)
  end
  return #findings
end

---@param args table
---@return integer? status
---@return string? message
function guard.run(args)
  local rules = load_rules(args.rules)
  -- It keeps its connection for good, since it is needed most when the server has none to give.
  local pool = try(cistern.pool {
    name = "guard",
    url = args.url or os.getenv "DATABASE_URL",
    min = 1,
    max = 1,
    max_lifetime = false,
    query_timeout = 10,
    statement_cache = 0,
  })

  local run = { args = args, rules = rules, pool = pool, saying = {} }
  while true do
    run.said, run.saying = run.saying, {}
    local broken, message, code = exceptions.protect(look_and_act, run)
    if args.once or code == "invalid" and not run.checked then
      pool:close()
      return broken and (broken > 0 and exit_status.CHECK_FAILED or exit_status.DONE), message
    elseif message then
      run.saying = run.said
      say(run, "error", { action = "error", reason = message:gsub("%c+", " ") })
    end
    cistern.sleep(args.interval)
  end
end

return guard
