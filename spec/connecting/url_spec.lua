local cistern = require "cistern"
local core = require "cistern.core"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local fails, value = pools.fails, pools.value
local server = postgres.start { tls = true }
server:sql [[
  create role app login password 'hunter+2';
  create schema "My ""Shop"; create table "My ""Shop".items as select 'theirs' as name;
  create schema sales; create table sales.items as select 'sales' as name;
  create table public.items as select 'public' as name]]

local AT = ("127.0.0.1:%d/postgres"):format(server.port)
local APP = "app:hunter%2B2@" .. AT
local DEAD = require("spec.support.process").free_port()
local ENCRYPTED = "(select ssl::text from pg_stat_ssl where pid = pg_backend_pid())"

describe("a URL from another driver", function()
  local open = pools.opener(server)

  for _, case in ipairs {
    { "postgres://" .. APP .. "?sslmode=require&supa=base-pooler.x&pgbouncer=true", ENCRYPTED, "true" },
    { "postgres://" .. APP .. "?sslmode=no-verify", ENCRYPTED, "true" },
    { "postgres://" .. APP .. "?ssl=false", ENCRYPTED, "false" },
    { "postgres://" .. APP .. "?sslmode=require&ssl=0", ENCRYPTED, "true" },
    { "postgresql://" .. APP .. "?sslmode=require&channel_binding=require&", ENCRYPTED, "true" },
    { "jdbc:postgresql://" .. APP .. "?options=-c work_mem=7MB", "current_setting('work_mem')", "7MB" },
    { "postgresql://" .. APP .. "?statement_timeout=9000", "current_setting('statement_timeout')", "9s" },
    { "postgresql+psycopg2://" .. APP .. "?options=-c+work_mem%3D7MB", "current_setting('work_mem')", "7MB" },
    { "postgres://" .. APP .. "?options=-c app.password%3Dx", "current_setting('app.password')", "x" },
    {
      "postgresql+psycopg://postgres@/postgres?host=127.0.0.1&port="
        .. server.port
        .. "&host=127.0.0.1&port="
        .. DEAD,
      "current_user",
      "postgres",
    },
    { "postgresql+asyncpg://" .. APP .. "?ssl=require", ENCRYPTED, "true" },
    {
      "jdbc:postgresql://" .. AT .. "?user=app&password=hunter%2B2&ApplicationName=a+b",
      "current_user || current_setting('application_name')",
      "appa b",
    },
    {
      "jdbc:postgresql://" .. APP .. "?ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory",
      ENCRYPTED,
      "true",
    },
    {
      "jdbc:postgresql://" .. APP .. "?targetServerType=primary&currentSchema=a,b",
      "current_setting('search_path')",
      "a,b",
    },
    {
      ("host=127.0.0.1 port=%d user=postgres TimeZone=Asia/Shanghai"):format(server.port),
      "current_setting('timezone')",
      "Asia/Shanghai",
    },
  } do
    it("works: " .. case[1]:gsub(server.port, "PORT"):gsub(DEAD, "DEAD"), function()
      assert.equal(
        case[3],
        value(open { url = case[1], min = 0, acquire_timeout = 20 }, "select " .. case[2])
      )
    end)
  end

  it("is no weaker than it is to that driver", function()
    local function mode(url)
      return core.connects_with(open({ url = url, min = 0 }).handle, "sslmode")
    end
    assert.equal("verify-full", mode("jdbc:postgresql://" .. APP .. "?ssl=true"))
    assert.equal("verify-full", mode("jdbc:postgresql://" .. APP .. "?ssl"))
    assert.equal("verify-ca", mode("jdbc:postgresql://" .. APP .. "?sslmode=verify-ca&ssl=true"))
    assert.equal("verify-full", mode("postgres://" .. APP .. "?sslmode=verify-full&ssl=1"))
    assert.equal("require", mode("postgres://" .. APP .. "?ssl=true"))
    assert.equal("verify-full", mode("postgres://" .. APP .. "?sslmode=verify-full&ssl=TRUE"))
    assert.equal("verify-full", mode("ecto://" .. APP .. "?sslmode=verify-full&ssl=true"))
    assert.equal("verify-ca", mode("postgresql+asyncpg://" .. APP .. "?sslmode=verify-ca&ssl=true"))
    assert.equal("require", mode("ecto://" .. APP .. "?ssl=true&sslmode=prefer"))
  end)

  it("is refused with the parameter and what to write, and never the password", function()
    for tail, pattern in pairs {
      ["?pgbouncer=true&connection_limit=1"] = "connection_limit.*option max",
      ["?pool_timeout=10"] = "pool_timeout.*option acquire_timeout",
      ["?sslaccept=strict"] = "sslaccept.*sslmode=verify%-full",
      ["?ssl=maybe"] = "ssl,.*sslmode=require",
      ["?work_mem=1MB"] = '"work_mem".*options=%-c',
      ["?host=127.0.0.1:" .. server.port] = "host.*has a port in it",
      ["?load_balance_hosts=yes"] = "load_balance_hosts must be",
      ["?password=x&socketTimeout=3"] = "socketTimeout.*query_timeout",
      ["?password=my&hunter=2"] = "parameter 2",
      ["?password=my&hunter"] = "%%26",
      ["?password=hunter%"] = "%%25",
      ["?password=hunter%00"] = "%%00",
      ["?sslmode=require?password=hunter"] = 'second "="',
      ["?application_name=hunter?sslmode=verify-full"] = 'second "="',
      ["?application_name=hunter;sslmode=require"] = 'second "="',
      ["?pgbouncer=true?sslmode=require"] = 'second "="',
      ["?options=-cwork_mem%3D1MB?sslmode=require"] = 'second "="',
      ["?options=-cwork_mem%3D1MB;password=hunter"] = 'second "="',
      ["?options=-cwork_mem%3D1MB%20password%3Dhunter"] = "options runs on",
      ["&password=hunter"] = "dbname runs on",
      [";user=app;Password=hunter"] = "dbname runs on",
    } do
      for _, scheme in ipairs { "postgresql://", "jdbc:postgresql://", "postgresql+psycopg://" } do
        local url = scheme .. APP .. tail
        fails("invalid", pattern, cistern.pool { url = url, min = 0 })
        assert.is_nil(select(2, cistern.pool { url = url, min = 0 }):find "hunter", url)
      end
    end
    for _, url in ipairs {
      "'postgresql://" .. APP .. "?sslmode=require'",
      "DATABASE_URL=postgresql://" .. APP,
      "jdbc:mysql://" .. APP .. "?a=b",
      "host=127.0.0.1;Password=hunter",
      "Host=127.0.0.1;Password=hunter",
      "password='hunter",
      "dbname=postgresql://" .. APP,
      "options=-cwork_mem=1MB;password=hunter",
    } do
      local pool, message = cistern.pool { url = url, min = 0 }
      assert.is_nil(pool)
      assert.is_nil(message:find "hunter", message)
    end
  end)

  local function check_schema(url)
    local theirs = open { url = url .. "?pgbouncer=true&schema=My%20%22Shop", max = 1, acquire_timeout = 20 }
    local sales = open {
      url = url .. "?search_path=sales,public",
      max = 1,
      init_sql = "select from items where name = ''",
    }
    local plain = open { url = url, max = 1 }
    for _ = 1, 3 do
      assert.equal("theirs", value(theirs, "select name from items"))
      assert.equal("public", value(plain, "select name from items"))
      assert.equal("sales", value(sales, "select name from items"))
      assert.equal(
        "public",
        value(theirs:with { settings = { search_path = "public" } }, "select name from items")
      )
    end
    return theirs
  end

  it("sets the schema as the session's default", function()
    local pool = check_schema(server.url)
    assert.equal("theirs", assert(pool:script "reset all; select name from items")[1].name)
  end)

  for name, settings in pairs {
    ["in transaction mode"] = {},
    ["in session mode"] = { pool_mode = "session" },
    ["that ignores options"] = { ignore_startup_parameters = "options" },
  } do
    it("sets the schema for its own pool alone behind a PgBouncer " .. name, function()
      check_schema(pgbouncer.start(server, settings).url)
    end)
  end
end)
