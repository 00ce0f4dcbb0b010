-- How long an nginx worker is held by a large reply or parameter: the longest gap that a 1 ms timer sees.
local bench = require "bench.harness"
local nginx = require "spec.support.nginx"

local ROUNDS = 3

local database = bench.postgres()
database:sql [[
  create table accounts as
    select id, id % 100 as branch, id * 7 as balance, repeat(md5(id::text), 2) as note from generate_series(1, 500000) id;
  create table blobs (doc json, numbers int[], bytes bytea, words text);
  alter table blobs alter doc set storage external, alter numbers set storage external,
    alter bytes set storage external, alter words set storage external;
  insert into blobs select (select json_agg(a) from accounts a where id <= 420000),
    array(select generate_series(1, 6000000)), convert_to(repeat('x', 25000000), 'utf8'), repeat('x', 50000000)]]

local CASES = {
  { "500,000 rows", "tables", "table accounts", 500000 },
  { 'the same with rows = "json"', "json", "table accounts" },
  { "the same through the adapter", "adapter", "table accounts", 500000 },
  { "one JSON value", "tables", "select doc as v from blobs", 420000 },
  { "one array", "tables", "select numbers as v from blobs", 6000000 },
  { "one bytea", "tables", "select bytes as v from blobs", 25000000 },
  { "one text", "tables", "select words as v from blobs", 50000000 },
  { "a parameter of 40 MB", "40000000", "select octet_length($1::text) as n", 40000000 },
  { "a parameter of 400 MB", "400000000", "select octet_length($1::text) as n", 400000000 },
}

local READ = [[
  local cistern = require "cistern"
  local pool, args = cistern.get "bench", ngx.req.get_uri_args()
  local source = args.way == "json" and pool:with { rows = "json" } or pool
  if args.way == "adapter" then
    source = require("cistern.pgmoon").new { pool = pool }
    assert(source:connect())
  end
  local params = { tonumber(args.way) and ("x"):rep(args.way) }
  collectgarbage()
  local gaps, reading = {}, true
  local watcher = ngx.thread.spawn(function()
    while reading do
      local before = cistern.now()
      ngx.sleep(0.001)
      gaps[#gaps + 1] = cistern.now() - before
    end
  end)
  local started = cistern.now()
  local rows = assert(source:query(args.sql, unpack(params)))
  local seconds = cistern.now() - started
  reading = false
  ngx.thread.wait(watcher)
  table.sort(gaps)
  local size = params[1] and rows[1].n or #(type(rows) == "table" and rows[1].v or rows)
  ngx.print(require("cjson").encode { seconds = seconds, longest = gaps[#gaps], second = gaps[#gaps - 1], size = size })]]

local server = nginx.start {
  env = { DATABASE_URL = database.url },
  init_worker = [[require("cistern").pool { name = "bench", url = os.getenv "DATABASE_URL", query_timeout = 120 }]],
  locations = { ["/read"] = READ },
}

print "\n### A reply of about 50 MB, and large parameters, in nginx\n"
for _, case in ipairs(CASES) do
  local path = ("/read?way=%s&sql=%s"):format(case[2], (case[3]:gsub(" ", "+")))
  local seconds, longest, second = {}, {}, {}
  for round = 1, ROUNDS do
    local run = server:json(path, { timeout = 120 })
    assert(run.size == (case[4] or run.size), case[1] .. " gave a wrong result")
    seconds[round], longest[round], second[round] = run.seconds, run.longest, run.second
  end
  bench.figure(
    case[1],
    ("%s in all; the longest gap %s, and the next %s"):format(
      bench.time(bench.median(seconds)),
      bench.time(bench.median(longest)),
      bench.time(bench.median(second))
    )
  )
end
