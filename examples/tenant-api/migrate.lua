-- Brings the database at OWNER_URL up to a version, by default the latest, while the API goes on serving.
--
--   lua5.4 migrate.lua [VERSION]
package.path = (arg[0]:match ".*/" or "") .. "?.lua;" .. package.path
local cistern = require "cistern"
local migrations = require "migrations"

local LOCK = 7301 -- any number that nothing else in the database locks
local LOCK_TRIES = 100
local LOCK_REFUSED = { ["55P03"] = true, ["40P01"] = true }

local RECORD = "insert into migrations (version, name) values ($1, $2)"

local function say(format, ...)
  print(format:format(...))
  io.stdout:flush()
end

-- It asks again and again, because a statement that waited for the lock would hold a snapshot, for which the
-- other migrator's CREATE INDEX CONCURRENTLY would wait in turn.
local function take_turn(conn)
  local told = false
  while not assert(conn:query("select pg_try_advisory_lock($1) as taken", LOCK))[1].taken do
    if not told then
      say "waiting for another migration to end"
      told = true
    end
    cistern.sleep "100ms"
  end
end

-- While DDL waits for a table's lock, every request queues behind it. So it gives up soon, and tries again.
local function apply_sql(conn, version, migration)
  for try = 1, LOCK_TRIES do
    local done, message, code = conn:transaction(function()
      assert(conn:query "set local lock_timeout = '200ms'")
      assert(conn:query(RECORD, version, migration.name))
      return conn:script(migration.sql)
    end)
    if done or not LOCK_REFUSED[code] or try == LOCK_TRIES then
      return assert(done, message)
    end
    say("%d: a table is in use; trying again", version)
    cistern.sleep "300ms"
  end
end

local function migrate(wanted)
  local target = not wanted and #migrations or tonumber(wanted:match "^%d+$" or "")
  assert(migrations[target or 0], "the version must be from 1 to " .. #migrations)
  local url = assert(os.getenv "OWNER_URL", "set OWNER_URL")
  local pool = assert(cistern.pool { name = "migrate", url = url, max = 1, query_timeout = false })
  -- The advisory lock belongs to this session, so it ends with the process, however that ends.
  local conn = assert(pool:acquire())
  take_turn(conn)
  assert(conn:query [[
    create table if not exists migrations (
      version integer primary key, name text not null, applied_at timestamptz not null default now())]])
  local current = assert(conn:query "select coalesce(max(version), 0) as version from migrations")[1].version
  for version = current + 1, target do
    local migration = migrations[version]
    if migration.sql then
      apply_sql(conn, version, migration)
    else
      migration.run(conn)
      assert(conn:query(RECORD, version, migration.name))
    end
    say("%d: %s", version, migration.name)
  end
  say("the database is at version %d", math.max(current, target))
  conn:release()
end

local done, problem = pcall(migrate, arg[1])
if not done then
  io.stderr:write("migrate: ", tostring(problem), "\n")
end
os.exit(done, true)
