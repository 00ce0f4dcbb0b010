-- How fast a budget moves connections between processes, and what its upkeep costs the server.
local bench = require "bench.harness"
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local fleet = require "spec.support.fleet"
local process = require "spec.support.process"

local SECONDS = 2 * (tonumber(os.getenv "BENCH_SECONDS" or "") or 3)
local TOTAL, MAX = 64, 20

local database = bench.postgres { max_connections = 400 }

local function time_until(condition)
  local started = bench.now()
  eventually(condition, { timeout = 60 })
  return bench.now() - started
end

local function movement()
  local members, watch = {}, fleet.watch(database, "member-\\d+")
  local function at_work(member, count)
    return function()
      return watch.look() and member:sessions "wait_event = 'PgSleep'" >= count
    end
  end
  local function order_others(callers)
    for index = 2, #members do
      members[index]:order(callers)
    end
  end
  for index = 1, 16 do
    members[index] = fleet.member(
      database,
      "member-" .. index,
      { budget = "fleet", total = TOTAL, max = MAX, callers = MAX }
    )
  end
  local settled = 0
  for _, member in ipairs(members) do
    settled = settled + time_until(at_work(member, 4))
  end
  watch.keep(3) -- newcomers may borrow
  watch.most = 0
  local in_use = {}
  for look = 1, 100 do
    watch.keep(0.02)
    in_use[look] = select(2, watch.look())
  end
  order_others(0)
  local moved = time_until(at_work(members[1], MAX))
  members[1].child:stop "KILL"
  local freed = time_until(function()
    return watch.look() and database:number "select count(*) from cistern.members_v1" == 15
  end)
  for _, member in ipairs(members) do
    assert(member.child:errors() == "", member.child:errors())
    member.child:stop()
  end

  print(
    ("A budget: 16 processes with max = %d and a total of %d, settled after %s\n"):format(
      MAX,
      TOTAL,
      bench.time(settled)
    )
  )
  bench.figure("the most connections at once, from then on", bench.number(watch.most))
  bench.figure("running a statement under full demand", ("%.0f%%"):format(100 * bench.median(in_use) / TOTAL))
  bench.figure("one process has its 20 after", bench.time(moved))
  bench.figure("its share is free after kill -9 in", bench.time(freed))
end

-- A process that has ended keeps its last count.
local used = {}
local function server_seconds()
  for _, pid in ipairs(process.children_of(database.child.pid)) do
    local readable, seconds = pcall(bench.thread_cpu, pid)
    used[pid] = readable and seconds or used[pid]
  end
  local sum = 0
  for _, seconds in pairs(used) do
    sum = sum + seconds
  end
  return sum
end

local function reading(session)
  local row = session:sql [[
    select pg_current_wal_insert_lsn() - '0/0' as wal, pg_snapshot_xmax(pg_current_snapshot()) as writes]][1]
  return {
    at = bench.now(),
    server = server_seconds(),
    own = os.clock(),
    wal = tonumber(row.wal),
    writes = tonumber(row.writes),
  }
end

-- Each pool is a member with a thread and a connection of its own, just as if it had a process to itself.
local function upkeep(count)
  local pools, session = {}, database:connect()
  for index = 1, count do
    pools[index] = assert(cistern.pool {
      url = database.url,
      min = 1,
      max = MAX,
      budget = { name = "of " .. count, total = 2 * count },
    })
  end
  for _, pool in ipairs(pools) do
    assert(pool:wait_ready(60))
  end
  cistern.sleep(SECONDS)
  local before = reading(session)
  cistern.sleep(SECONDS)
  local after = reading(session)
  for _, pool in ipairs(pools) do
    assert(pool:close())
  end
  assert(after.writes > before.writes, "no member renewed")
  local function rate(name)
    return (after[name] - before[name]) / (after.at - before.at)
  end
  return {
    bench.number(count),
    bench.number(rate "writes"),
    ("%.1f%%"):format(100 * rate "server"),
    bench.time(rate "server" / rate "writes"),
    bench.number(rate "wal" / 1024) .. " kB",
    ("%.2f%%"):format(100 * rate "own" / count),
  }
end

-- One live member among 5,000 rows, for the two steps whose cost could follow the size of the fleet.
local function large_fleet()
  local session = database:connect()
  session:sql [[
    insert into cistern.budgets_v1 (name, total, claimed, members) values ('large', 10000, 10000, 5000);
    insert into cistern.members_v1 (budget, id, claim, demand, min, max, total, total_rank, renewed, expires)
    select 'large', id, 2, 2, 1, 20, 10000, 0, now(), now() + '1 h' from generate_series(1, 5000) id;
    analyze;
    prepare renew (bigint) as select granted from cistern.renew_v1(
      'large', $1, 'host', 1, 'pool', 2, 2, 2, 1, 20, 10000, 0, 0, '{}', '1 h', '1 h')]]
  local function cost(statement)
    local before = server_seconds()
    local run = bench.repeated(SECONDS / 4, function(n)
      return session:sql(statement(n))
    end)
    return (server_seconds() - before) / run.count
  end
  local renewal = cost(function(n)
    return ("execute renew (%d)"):format(n % 5000 + 1)
  end)
  local survey = cost(function()
    return [[
      select id from cistern.members_v1
      where budget = 'large' and backends <> '{}' and renewed < now() - interval '3 s' limit 1;
      select id, demand, min, max, total, total_rank from cistern.survey_v1('large')]]
  end)
  print(
    ("\nAmong 5,000 rows and back to back, a renewal takes the server %s and a survey %s."):format(
      bench.time(renewal),
      bench.time(survey)
    )
  )
end

movement()
print()
bench.table(
  { "Members", "Writes/s", "Server, of a core", "Server, a write", "WAL/s", "A member, of a core" },
  { upkeep(16), upkeep(160) }
)
large_fleet()
