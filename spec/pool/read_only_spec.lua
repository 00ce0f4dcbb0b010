-- What a standby would refuse, a read_only view is refused on the primary too.
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database, fails, value = postgres.shared(), pools.fails, pools.value
local INSERT = "insert into notes values (1)"

database:sql [[create table notes (n int);
  create function sly() returns int language sql as 'insert into notes values (2) returning n']]

describe("a read_only view", function()
  local open = pools.opener(database)

  local function refuses_writes(address)
    local pool = open { url = address.url, max = 1 }
    local view = assert(pool:with { read_only = true })
    for _ = 1, 3 do
      assert(pool:query "select sly()")
      for _, source in ipairs { view, view:with { settings = { work_mem = "5MB" } } } do
        fails("25006", "read%-only", source:query(INSERT))
        fails("25006", "read%-only", source:query "select sly()")
        fails("25006", "read%-only", source:query "select * from notes for update")
        fails("25006", "read%-only", source:script("select 1; " .. INSERT))
        fails("25006", "read%-only", source:atomic { { "select 1" }, { INSERT } })
        fails("25006", "read%-only", source:batch("insert into notes values ($1)", { { 1 } }))
        fails("25006", "read%-only", source:copy_in("copy notes from stdin", "1\n"))
        fails(
          "25006",
          "read%-only",
          source:transaction(function(conn)
            return conn:query(INSERT)
          end)
        )
        fails(
          "invalid",
          "may write",
          source:transaction({ read_only = false }, function(conn)
            return conn:query(INSERT)
          end)
        )
        local conn = assert(source:acquire())
        fails("25006", "read%-only", conn:query(INSERT))
        conn:release()
        assert.equal(0, value(source, "select count(*) from notes where n = 1"))
      end
    end
    assert(pool:query "truncate notes")
    assert(pool:close())
  end

  it("cannot write, and leaves its connection able to", function()
    refuses_writes(database)
  end)

  it("cannot behind PgBouncer either", function()
    local bouncer = pgbouncer.start(database)
    refuses_writes(bouncer)
    bouncer:stop()
  end)
end)
