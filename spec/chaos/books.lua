-- Checks what the jobs wrote against what they reported. What has been checked is deleted, so the tables stay small.

local jobs = require "spec.chaos.jobs"

local books = {}

books.SCHEMA = ([[
create table accounts (id int primary key, balance bigint not null);
insert into accounts select generate_series(1, %d), 1000000;
-- Each balance before the entries that are still there.
create table opening as table accounts;
-- No key: a write that ran twice must show, not be refused.
create table entries (job int, n int check (n > 0), source int, target int, amount int);
create view moves as select job, move.id, move.amount
  from entries, lateral (values (source, -amount), (target, amount)) move (id, amount) where source is not null;
create function transfer(job int, source int, target int, amount int) returns int language sql as $$
  select from accounts where id in ($2, $3) order by id for update;
  update accounts set balance = balance + case when id = $2 then -$4 else $4 end where id in ($2, $3);
  insert into entries values ($1, 1, $2, $3, $4) returning job
$$]]):format(jobs.ACCOUNTS)

books.REQUIRED = { writes = { "committed", "absent", "unknown" } }

local FOUND = [[select job, count(*), count(distinct n) as different, max(n) as last from entries
  where job = any('{%s}') group by job]]
local FORGET = [[
update opening set balance = balance + moved
  from (select id, sum(amount) as moved from moves where job = any('{%s}') group by id) m where m.id = opening.id;
delete from entries where job = any('{%s}')]]
local UNBALANCED = [[select count(*) from accounts join opening using (id)
  left join (select id, sum(amount) from moves group by id) m using (id)
  where accounts.balance <> opening.balance + coalesce(sum, 0)]]

--- What a job's report promises of its entries: "committed", "absent" or "unknown".
function books.promise(job)
  local report = job.report
  if job.way or job.spoiled or report.outcome == "rolled_back" or report.outcome == "not_sent" then
    return "absent"
  end
  return report.ok and "committed" or "unknown"
end

--- Audits jobs that write, which ended so long ago that none can still commit.
function books.audit(database, settled, tally)
  local ids, found = {}, {}
  for i, job in ipairs(settled) do
    ids[i] = job.id
  end
  local list = table.concat(ids, ",")
  for _, row in ipairs(database:sql(FOUND:format(list))) do
    found[tonumber(row.job)] = row
  end
  for _, job in ipairs(settled) do
    local promise, row = books.promise(job), found[job.id]
    local count = row and tonumber(row.count) or 0
    local whole = count == job.writes and row.different == row.count and row.last == row.count
    if promise == "committed" and not whole or count > 0 and (promise == "absent" or not whole) then
      tally:problem(
        "wrong books",
        job,
        ("%d of its %d entries are there, for %s"):format(count, job.writes, promise)
      )
    end
    tally:count("writes", promise)
    if promise == "unknown" and whole then
      tally:count("writes", "unknown that had committed")
    end
  end
  database:sql(FORGET:format(list, list))
  if database:number(UNBALANCED) > 0 then
    tally:problem("wrong books", nil, "the balances do not match the transfers")
  end
  -- A restart loses the figures that would prompt autovacuum.
  database:sql "vacuum (truncate false, skip_locked) entries, accounts, opening"
end

--- After the last audit, an entry can only have been committed late, or by nobody.
function books.close(database, tally)
  for _, row in ipairs(database:sql "select distinct job from entries limit 10") do
    tally:problem("wrong books", nil, ("job %s wrote after it was audited"):format(row.job))
  end
end

return books
