-- An atomic's `expect`, for every sort of statement. What `query` gives for the same one is the oracle.
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local unpack = table.unpack or rawget(_G, "unpack")
local VERSION = database:number "show server_version_num"

database:sql [[
  create table t (id int primary key, n int, note text);
  create table log (what text);
  create table parted (id int, n int) partition by range (id);
  create table parted_low partition of parted for values from (0) to (10);
  create table parted_high partition of parted for values from (10) to (99);

  create table picky (id int);
  create function skip_odd() returns trigger language plpgsql as $$
    begin insert into log values ('seen'), ('twice'); return case when new.id % 2 = 0 then new end; end $$;
  create trigger skip_odd before insert on picky for each row execute function skip_odd();
  create view front as select id from picky;
  create trigger skip_odd instead of insert on front for each row execute function skip_odd();
  create view plain_view as select * from t where id < 3;

  create table audited (id int);
  create rule also_log as on insert to audited do also insert into log values ('a'), ('b'), ('c');
  create view ruled as select id from audited;
  create rule instead_insert as on insert to ruled do instead insert into picky values (new.id) returning id;
  create rule instead_nothing as on update to ruled do instead nothing;
  create view soft as select id from t;
  create rule soft_delete as on delete to soft do instead update t set note = 'gone' where id = old.id returning id;

  create table resetting (id int);
  create function reset_all() returns trigger language plpgsql as $$ begin reset all; return new; end $$;
  create trigger reset_all after insert on resetting for each row execute function reset_all();

  create table secret (owner text, n int);
  alter table secret enable row level security;
  create policy writes on secret for insert with check (true);
  create policy changes on secret for update using (owner = 'me');
  grant insert, update on secret to pg_monitor;

  create function refill() returns void language sql as $$
    delete from t; delete from log; delete from parted; delete from picky; delete from audited; delete from secret;
    insert into t values (1, 10, 'one'), (2, 20, null), (3, 30, 'three');
    insert into parted values (1, 1), (2, 2), (11, 3);
    insert into secret values ('me', 1), ('me', 2), ('you', 3) $$]]

local CONTENTS =
  [[select array[(select array_agg(t order by id)::text from t), (select count(*)::text from log),
  (select array_agg(p order by id)::text from parted p), (select array_agg(id order by id)::text from picky),
  (select count(*)::text from audited), (select array_agg(s order by owner, n)::text from secret s)]::text]]

local CASES = {
  { 1, "update t set n = n - $2 where id = $1 and n >= $2", 1, 4 },
  { 0, "update t set n = n - $2 where id = $1 and n >= $2", 1, 11 },
  { 2, "update t set n = 0 where id < 3 returning *, n + 1 as more, id" },
  { 0, "delete from t where false returning note" },
  { 3, "delete from t" },
  { 1, "insert into log default values" },
  { 2, "insert into t select id + 5, n from t order by id limit 2" },
  { 1, "insert into t values (1), (4) on conflict do nothing" },
  {
    2,
    "insert into t values (1), (2), (4) on conflict (id) do update set n = 0 where t.id = 1 returning id",
  },
  { 3, "select id, note, n / 3.0 as third, array[id] as ids, to_jsonb(t) as doc from t order by id desc" },
  { 0, "select * from t where id = $1", 9 },
  { 2, "select id from t order by id limit 2 for update skip locked" },
  { 3, "select from t" },
  { 1, "select 1 as a, 2 as a, 'x', null, $1, row(1, 'b'), pg_sleep(0)", "y" },
  { 4, "select generate_series(1, 4)" },
  { 1, "select count(*) from t where false" },
  { 4, "select id from t union all select 7 order by 1" },
  { 2, "(select 1) union (select 2) order by 1" },
  { 2, "values (1, 'a'), (2, 'b')" },
  { 3, "table t order by id" },
  { 1, "with gone as (delete from t returning n) select sum(n) from gone" },
  { 0, "with gone as (delete from t returning n) select where false" },
  { 2, "with gone as (delete from t where id > 1 returning id) insert into log select id from gone" },
  {
    1,
    "with update (returning_) as not materialized (select 2), values as (select 1) update t set n = 5 where id = 2",
  },
  { 1, "with a as (insert into log values ('x') returning what) (select * from a)" },
  {
    3,
    [[with recursive r(update) as (select 1 union all select update + 1 from r where update < 3)
      search depth first by update set delete cycle update set insert using set select update from r order by delete]],
  },
  { 1, "update t set n = 1 where id = 1;" },
  { 1, "; /* a */ update t set n = 1 where id = 1 -- returning" },
  { 1, "select 1 -- one\n; -- two\n; /* three */" },
  { 1, "update t set note = 'returning; --' || $x$)$x$ || E'\\'' where id = 1" },
  { 1, 'insert into log select x.returning from (select 1 as returning) x, (select 2 as "returning") y' },
  { 1, "insert into log select 1 as returning" },
  { 2, "update parted set id = id + 20 where id < 10" },
  { 1, "insert into picky values (1), (2), (3)" },
  { 2, "insert into front values (1), (2), (4)" },
  { 2, "update plain_view set n = 0" },
  { 1, "insert into audited values (1)" },
  { 1, "insert into audited values (1) returning id" },
  { 1, "insert into ruled values (2)" },
  { 1, "insert into secret values ('you', 9)", role = "pg_monitor" },
  { 2, "update secret set n = 0", role = "pg_monitor" },
}
local MERGE = [[merge into t using (values (1), (2), (8)) s(id) on t.id = s.id
  when matched and t.id = 1 then delete when not matched then insert values (s.id)]]
if VERSION >= 170000 then
  CASES[#CASES + 1] = { 2, MERGE }
  CASES[#CASES + 1] = { 2, MERGE .. " returning merge_action(), s.id" }
end

local function answer(rows)
  return { rows = { unpack(rows) }, affected = rows.affected, columns = rows.columns, tag = rows.tag }
end

describe("expect", function()
  local open = pools.opener(database)

  it("is enforced for every sort of statement, whose answer and effects stay its own", function()
    local pool = open { max = 1 }
    for _, case in ipairs(CASES) do
      local count, sql = case[1], case[2]
      local view = pool:with { rows = "array", settings = { role = case.role } }
      assert(pool:query "select refill()")
      local before = value(pool, CONTENTS)
      local wanted = answer(assert(view:query(unpack(case, 2))))
      local after = value(pool, CONTENTS)
      assert.equal(count, wanted.affected, sql)

      assert(pool:query "select refill()")
      for _, wrong in ipairs { count + 1, count > 0 and count - 1 or nil } do
        local details =
          fails("unexpected_rows", "^step 1 ", view:atomic { { expect = wrong, unpack(case, 2) } })
        assert.same({ step = 1, expected = wrong, actual = count, outcome = "rolled_back" }, details, sql)
        assert.equal(before, value(pool, CONTENTS), sql)
      end
      assert.same(wanted, answer(assert(view:atomic { { expect = count, unpack(case, 2) } })[1]), sql)
      assert.equal(after, value(pool, CONTENTS), sql)
    end
  end)

  it("counts each step alone, in each atomic", function()
    local pool = open { max = 1, reset = "never" }
    for _ = 1, 2 do
      local results = assert(pool:atomic {
        { "select refill()" },
        { "update t set n = 0", expect = 3 },
        { "reset all" },
        { "select where false", expect = 0 },
        { "delete from t where id = 1", expect = 1 },
      })
      assert.equal(5, #results)
    end
  end)

  it("leaves a statement's own error as query gives it", function()
    local pool = open()
    assert(pool:query "select refill()")
    for _, sql in ipairs {
      "select 'é', missing from t",
      "with a as (select 1) select nothing(2)",
      "update t set n =",
      "update t set note = 'open",
      "select 1) as a, (select 2",
      "delete from t returning",
      "select 'cistern did not expect this many rows: 1'::int",
      "select note::int from t",
      "select 1 / (n - 20) from t",
      "insert into t values (1)",
      "select count(*) from t for update",
    } do
      local _, message, code, details = pool:query(sql)
      details.step = 2
      for expect = 0, 1 do
        assert.same(
          { nil, message, code, details },
          { pool:atomic { { "select 1" }, { sql, expect = expect } } }
        )
      end
    end
  end)

  it("is refused before anything is sent where the text shows that it cannot be enforced", function()
    local pool = open()
    for sql, cause in pairs {
      ["call anything()"] = "only the rows of a SELECT",
      ["create table copied as table t"] = "only the rows of a SELECT",
      ["explain analyze delete from t"] = "only the rows of a SELECT",
      ["with a as (select 1)"] = "only the rows of a SELECT",
      ["select * into copied from t"] = "SELECT INTO",
      ["(with a as (delete from t returning 1) table a)"] = "inside parentheses",
      [MERGE] = VERSION < 170000 and "MERGE can be counted only from PostgreSQL 17" or nil,
    } do
      local details = fails("invalid", cause, pool:atomic { { "select 1" }, { sql, expect = 1 } })
      assert.same({ step = 2, outcome = "not_sent" }, details)
    end
    assert.equal(0, pool:stats().queries)
  end)

  it("keeps nothing, and gives the cause, where only the server can tell that", function()
    local pool = open()
    assert(pool:query "select refill()")
    local before = value(pool, CONTENTS)
    for _, case in ipairs {
      { "update ruled set id = 1", 0, "cannot count its rows: .*RETURNING" },
      { "delete from soft where id = 1", 0, "a rule does another command" },
      { "insert into resetting values (1)", 1, "changes the setting" },
    } do
      local details =
        fails("invalid", case[3], pool:atomic { { "delete from parted" }, { case[1], expect = case[2] } })
      assert.same({ 2, "rolled_back" }, { details.step, details.outcome })
      assert.equal(before, value(pool, CONTENTS))
    end
  end)

  it("reads a statement as the server does when backslashes are escapes", function()
    if VERSION >= 190000 then
      return
    end
    local pool = open { init_sql = "set standard_conforming_strings = off; set escape_string_warning = off" }
    assert(pool:query "select refill()")
    assert(pool:atomic { { [[update t set note = 'it\'s returning \'' where id = 1]], expect = 1 } })
    assert.equal("it's returning '", value(pool, "select note from t where id = 1"))
  end)
end)
