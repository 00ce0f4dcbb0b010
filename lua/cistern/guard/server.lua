-- What the guard asks of PostgreSQL. Only client backends are ever listed or ended, and never the guard's own.
local exceptions = require "cistern.base.exceptions"

local try = exceptions.try

local server = {}

local IS_CLIENT = "backend_type = 'client backend' and pid <> pg_backend_pid()"

local SESSIONS = [[
  select pid, coalesce(host(client_addr), 'local') as address, coalesce(usename, '') as user,
    application_name as application, coalesce(datname, '') as database, coalesce(state, '') as state,
    coalesce(extract(epoch from now() - state_change), 0)::float8 as state_for,
    extract(epoch from now() - backend_start)::float8 as age,
    extract(epoch from backend_start)::text as started, coalesce(extract(epoch from state_change)::text, '') as changed,
    array_to_string(array(
      select place from unnest(string_to_array($1, ',')) with ordinality as rule (address, place)
      where case address when '' then false when 'local' then client_addr is null else client_addr <<= address::inet end
    ), ' ') as ranges
  from pg_stat_activity where ]] .. IS_CLIENT

-- Without pg_read_all_stats, another role's session shows little more than its user and database.
local USE = [[
  select count(*) filter (where backend_type = 'client backend')::int as seen,
    count(*) filter (where backend_type is null and usename is not null and datname is not null)::int as hidden,
    current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int as room
  from pg_stat_activity]]

local TERMINATE = [[
  select pg_terminate_backend(pid) as ended from pg_stat_activity
  where pid = $1 and extract(epoch from backend_start)::text = $2
    and ($3 = '' or extract(epoch from state_change)::text = $3) and ]] .. IS_CLIENT

---Has the server parse each address, so that a malformed one is found before any session matches it. Throws.
---@param pool table
---@param rules cistern.GuardRules
function server.check_addresses(pool, rules)
  for position, rule in ipairs(rules) do
    if rule.address and rule.address ~= "local" then
      local parsed, message, code = pool:query("select $1::inet", rule.address)
      if code == "22P02" then
        exceptions.throw('rule %d: "%s" is a malformed range', position, rule.address)
      end
      try(parsed, message, code)
    end
  end
end

---Throws if the server does not answer.
---@param pool table
---@param rules cistern.GuardRules
---@return { sessions: cistern.GuardSession[], used: integer, hidden: integer, room: integer }
function server.look(pool, rules)
  local addresses = {}
  for position, rule in ipairs(rules) do
    addresses[position] = rule.address or ""
  end
  local use = try(pool:query(USE))[1]
  local sessions = try(pool:query(SESSIONS, table.concat(addresses, ",")))
  for _, session in ipairs(sessions) do
    session.in_range = {}
    for position in session.ranges:gmatch "%d+" do
      session.in_range[tonumber(position)] = true
    end
  end
  return { sessions = sessions, used = use.seen + use.hidden, hidden = use.hidden, room = use.room }
end

---Ends the session, unless it has done something since it was judged and that could change the verdict.
---@param pool table
---@param finding cistern.GuardFinding
---@return boolean? ended
---@return string? message
function server.terminate(pool, finding)
  local session = finding.session
  local regardless = finding.broke == "deny" or (finding.broke == "max" and session.state ~= "idle")
  local rows, message =
    pool:query(TERMINATE, session.pid, session.started, regardless and "" or session.changed)
  return rows and rows[1] ~= nil and rows[1].ended, message
end

return server
