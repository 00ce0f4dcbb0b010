local cistern = require "cistern"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local array, bytea, json = cistern.array, cistern.bytea, cistern.json
local BYTES = [[\\nas\101]]

database:sql [[create domain blob as bytea;
  create table things (name text, tags text[], doc jsonb, data bytea, wrapped blob, parts bytea[])]]

describe("a parameter that the server would misread", function()
  local open = pools.opener(database)
  local pool

  before_each(function()
    database:sql "truncate things; insert into things (name, tags, doc) values ('red', '{red}', '[\"red\"]')"
    pool = open()
  end)

  it("is refused if it is a list where one value is expected", function()
    local list = array { "red" }
    for _, condition in ipairs {
      "name not in ($1)",
      "name NOT IN ('a', /* ) */ $1)",
      "name not in (($1))",
      "name not in ($1::text)",
      "name not in (select $1)",
      "name <> $1",
      "name <> $1::text",
      "name not in (cast($1 as text))",
      "name not in (lower($1::text))",
      "doc <> $1",
    } do
      local details = fails(
        "invalid",
        "parameter 1 is a list.*any%(%$1%)",
        pool:query("delete from things where " .. condition, list)
      )
      assert.equal("not_sent", details.outcome)
    end
    fails("invalid", "all%(%$1%)", pool:query("delete from things where name not in ($1)", json { "red" }))
    fails("invalid", "all%(%$1%)", pool:stream("select from things where name in ($1)", list))
    fails("invalid", "is a list", pool:batch("insert into things (name) values ($1)", { { "a" }, { list } }))
    for _, condition in ipairs {
      "name = any($1)",
      "tags in ($1)",
      "tags = $1",
      "tags::text = $1::text[]::text",
    } do
      assert.equal(1, value(pool, "select count(*) from things where " .. condition, list))
    end
    assert.equal(1, value(pool, "select count(*) from things where doc in ($1)", json { "red" }))
    assert.equal(1, value(pool, "select count(*) from things"))
  end)

  it("is refused if it has a backslash and is taken for a bytea", function()
    for sql, parameter in pairs {
      ["update things set data = $1"] = BYTES,
      ["update things set data = $1::bytea"] = "\\x41",
      ["update things set wrapped = $1"] = BYTES,
      ["update things set parts = $1"] = array { BYTES },
      ["delete from things where data <> all($1)"] = array { BYTES },
      ["insert into things (data) values ($1)"] = json { "\\" },
    } do
      fails("invalid", "parameter 1 .*cistern.bytea", pool:query(sql, parameter))
    end
    local sql = "insert into things (data) values ($1)"
    fails("invalid", "cistern.bytea", pool:batch(sql, { { "a" }, { BYTES } }))
    fails("invalid", "cistern.bytea", pool:batch(sql, { { bytea "a" }, { BYTES } }))
    assert.same(
      { { name = BYTES, data = BYTES, parts = { BYTES } } },
      (
        pool:query(
          "update things set name = $1, data = $2, parts = $3 returning name, data, parts",
          BYTES,
          bytea(BYTES),
          array { bytea(BYTES) }
        )
      )
    )
  end)

  it("is refused as soon as a column has become a bytea", function()
    database:sql "create table changing (v text)"
    for _ = 1, 8 do
      assert(pool:query("insert into changing values ($1)", BYTES))
    end
    database:sql "alter table changing alter v type bytea using null"
    fails("invalid", "cistern.bytea", pool:query("insert into changing values ($1)", BYTES))
  end)

  it("is refused if it stands for a column to sort or group by", function()
    for _, sql in ipairs {
      "select * from things order by $1",
      "select * from things order by lower(name), $1 desc limit 1",
      "select count(*) from things group by $1",
      "select * from things order by ($1)",
      [[select * from things order by $1::text collate "C"]],
      "select distinct on ($1) * from things",
      "select rank() over (partition by $1) from things",
    } do
      fails("invalid", "cistern.identifier", pool:query(sql, "name"))
    end
    assert(pool:query("select * from things order by name = $1, coalesce(name, $1) limit $2", "red", 1))
    assert(pool:query("select $1::text, count(*) from things group by $1", "all"))
    assert(pool:query("select name from things group by name union select $1", "red"))
  end)
end)

describe("cistern.identifier", function()
  local open = pools.opener(database)

  it("keeps any name a name", function()
    local pool, name = open(), [[a"; drop table things; --.É\]]
    assert(
      pool:query(
        ("create table %s (%s int)"):format(cistern.identifier("public", name), cistern.identifier(name))
      )
    )
    assert.same({ name }, assert(pool:query("table " .. cistern.identifier(name))).columns)
  end)

  it("raises for one that PostgreSQL would cut or refuse", function()
    for _, name in ipairs { "", "a\0b", ("a"):rep(64), 7, false } do
      assert.error_matches(function()
        cistern.identifier("public", name)
      end, "an identifier must")
    end
  end)
end)
