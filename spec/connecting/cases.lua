-- Ways to give libpq's settings, for comparing cistern with psql. Each has a `url`, an `env`, and a piece of
-- what the session must then show. Every one names the server that is started here.

local files = require "spec.support.files"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local server = postgres.start { tls = true }
server:sql [[create role app login password 'open sesame'; create role clerk login password 'it''s\']]
server:sql "create database shop"

local cases = { server = server }

cases.SHOW = [[select concat_ws('|', current_user, current_database(), '03/04/2026'::date::text,
  current_setting('timezone'), current_setting('geqo'), current_setting('work_mem'), pg_client_encoding(),
  nullif(nullif(current_setting('application_name'), 'psql'), 'default'),
  (select ssl from pg_stat_ssl where pid = pg_backend_pid())) as shown]]

local function folder(contents)
  local path = process.directory "settings"
  process.check { "mkdir", path .. "/.postgresql" }
  for name, text in pairs(contents) do
    process.check { "chmod", "600", files.write(path .. "/" .. name, text) }
  end
  return path
end

local AT = ("host=127.0.0.1\nport=%d\n"):format(server.port)
local PAIRS = AT:gsub("\n", " ") .. "user=postgres "
local SERVICES = ([[
# comment
[shopping]
nonsense
[shop]
  %s
user=app
user=clerk
password=open sesame
dbname=shop
options=-c work_mem=7MB -c timezone=Asia/Tokyo
client_encoding=LATIN1
[bare]
%s
[several]
host=127.0.0.1,127.0.0.1
port=%d,%d
user=postgres
application_name=second
]]):format(AT, AT, process.free_port(), server.port)

local empty = folder {}
local system = folder { ["pg_service.conf"] = SERVICES }
local file = system .. "/pg_service.conf"
local home = folder {
  [".pg_service.conf"] = "[bare]\n" .. AT .. "user=clerk\ndbname=shop\n",
  [".pgpass"] = ("127.0.0.1:%d:*:clerk:it's\\\\\n"):format(server.port),
}
local trusting = folder { [".postgresql/root.crt"] = files.read(server.certificate) }

cases.folder = folder

local function add(name, url, env, shows)
  env.HOME = env.HOME or empty
  cases[#cases + 1] = { name = name, url = url, env = env, shows = shows }
end

add("variables alone", "", {
  PGHOST = "127.0.0.1",
  PGPORT = server.port,
  PGUSER = "app",
  PGPASSWORD = "open sesame",
  PGDATABASE = "shop",
  PGAPPNAME = "till",
  PGCLIENTENCODING = "LATIN2",
  PGSSLMODE = "disable",
}, "app|shop|2026-03-04|UTC|on|4MB|LATIN2|till|f")
add("PGTZ, PGDATESTYLE and PGGEQO, over PGOPTIONS", PAIRS, {
  PGTZ = "America/Lima",
  PGDATESTYLE = "ISO, DMY",
  PGGEQO = "off",
  PGOPTIONS = "-c timezone=Asia/Tokyo -c work_mem=5MB",
}, "2026-04-03|America/Lima|off|5MB")
add(
  "blanks in a list of ports",
  PAIRS .. ("host=127.0.0.1,127.0.0.1 port='%d , %d'"):format(server.port, server.port),
  {},
  "postgres|"
)
add("PGTZ=default", PAIRS, { PGTZ = "Default" }, "|UTC|")
add("a URL, over variables", server.url .. "?application_name=a%20b+c&sslmode=disable&ssl=true", {
  PGUSER = "app",
  PGAPPNAME = "till",
  PGSSLMODE = "disable",
}, "|a b+c|t")
add("empty values, over variables", PAIRS .. "options = '' dbname=''", {
  PGOPTIONS = "-c work_mem=5MB",
  PGDATABASE = "shop",
}, "postgres|postgres|2026-03-04|UTC|on|4MB")
add(
  "quotes in pairs",
  PAIRS .. [[dbname = shop user='clerk'password=it\'s\\ application_name='a \'b']],
  {},
  "a 'b"
)
add("a service, over variables", "", {
  PGSERVICE = "shop",
  PGSERVICEFILE = file,
  PGUSER = "postgres",
  PGCLIENTENCODING = "LATIN2",
  PGAPPNAME = "till",
}, "app|shop|2026-03-04|Asia/Tokyo|on|7MB|LATIN1|till")
add("a URL, over a service", "postgresql://postgres@/postgres?service=shop", {
  PGSERVICE = "several",
  PGSERVICEFILE = file,
}, "postgres|postgres|2026-03-04|Asia/Tokyo|on|7MB|LATIN1|t")
add("variables, under a service", "service=bare", {
  PGSERVICEFILE = file,
  PGUSER = "app",
  PGDATABASE = "shop",
  PGPASSWORD = "open sesame",
  PGCLIENTENCODING = "LATIN2",
}, "app|shop|2026-03-04|UTC|on|4MB|LATIN2")
add("several hosts in PGSYSCONFDIR", "service=several", { PGSYSCONFDIR = system, HOME = home }, "|second|")
add(
  "the files in HOME, over the system's",
  "service=bare",
  { PGSYSCONFDIR = system, HOME = home },
  "clerk|shop"
)
add("PGPASSFILE", PAIRS .. "user=clerk dbname=shop", { PGPASSFILE = home .. "/.pgpass" }, "clerk|shop")
add(
  "root.crt in HOME",
  PAIRS .. "host=localhost hostaddr=127.0.0.1 sslmode=verify-full",
  { HOME = trusting },
  "UTF8|t"
)

--- What psql's session shows.
function cases.ask_psql(case)
  local psql = { postgres.program "psql", "-XAtw", "-d", case.url, "-c", cases.SHOW, env = case.env }
  return (process.check(psql):gsub("\n$", ""))
end

return cases
