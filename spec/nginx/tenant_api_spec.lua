local Load = require "spec.nginx.tenant_api.load"
local Site = require "spec.nginx.tenant_api.site"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local http = require "spec.support.http"
local process = require "spec.support.process"
local socket = require "socket"
local urls = require "socket.url"

describe("the example tenant API", function()
  local site, database, token
  local tenants = 0

  local function new_tenant()
    tenants = tenants + 1
    return site:add_tenant("tenant " .. tenants)
  end

  local function call(line, body, other_token)
    return http.request(site:request(other_token or token, line, body))
  end

  local function answers(status, text, response)
    assert.same({ status, text .. "\n" }, { response.status, response.body })
  end

  local function refuses(status, cause, response)
    assert.equal(status, response.status, response.body)
    assert.equal("application/json", response.headers["content-type"])
    assert.matches(cause, cjson.decode(response.body).error)
  end

  local function ids(query)
    local response, found = call("GET /documents?" .. query), {}
    assert.equal(200, response.status, response.body)
    for id in response.body:gmatch '{"id":(%d+),"body"' do
      found[#found + 1] = id
    end
    return table.concat(found, " ")
  end

  setup(function()
    site = Site.start()
    database = site.database
  end)

  before_each(function()
    token = new_tenant()
  end)

  it("answers the README's requests as it shows", function()
    assert.equal(Site.block '"version":1', process.check(site:shell(Site.block "curl")))
  end)

  it("keeps a document exact, and its id too", function()
    database:sql(
      ("update tenants set last_id = 9007199254740993000 where name = 'tenant %d'"):format(tenants)
    )
    local body = '{"z":[1874520963100274689,"1874520963100274689",0.1234567890123456789012345,1.50,1e3,-0],'
      .. '"a":{"l":[],"o":{},"n":null,"in":[[],{},null]},"é😀":"中\\"\\\\\\n\'; --$1","":false}'
    local text = ('{"id":9007199254740993001,"body":%s,"version":1}'):format(body)
    local created = call("POST /documents", body)
    answers(201, text, created)
    answers(200, text, call("GET " .. created.headers.location))
    answers(200, '{"documents":[' .. text .. "]}", call "GET /documents?after=9007199254740993000")
    answers(200, '{"documents":[]}', call "GET /documents?after=9007199254740993001")
    answers(200, (text:gsub("1}$", "2}")), call("PATCH " .. created.headers.location .. "?version=1", "{}"))
  end)

  it("changes only what a patch names, and to exactly what it says", function()
    call(
      "POST /documents",
      '{"price":1.50,"keep":1.0,"ref":1874520963100274689,"a":{"x":1,"y":[]},"b":[],"c":1}'
    )
    local patch = '{"price":1.5,"ref":"1874520963100274689","a":{"x":null,"z":18745209631002746891},'
      .. '"b":{"gone":null},"c":[null,0.10],"missing":null}'
    local body = '{"price":1.5,"keep":1.0,"ref":"1874520963100274689","a":{"y":[],"z":18745209631002746891},'
      .. '"b":{},"c":[null,0.10]}'
    answers(200, ('{"id":1,"body":%s,"version":2}'):format(body), call("PATCH /documents/1?version=1", patch))
  end)

  it("filters by exact values, a page at a time", function()
    for _, last in ipairs { 89, 88, 89, 89, 90 } do
      call("POST /documents", ('{"customer":{"id":18745209631002746%d},"tags":["é","b"]}'):format(last))
    end
    local where = "where=" .. urls.escape '{"customer":{"id":1874520963100274689},"tags":["é"]}'
    assert.equal("1 3", ids(where .. "&limit=2"))
    assert.equal("4", ids(where .. "&limit=2&after=3"))
    assert.equal("1 2 3 4 5", ids "")
  end)

  it("shows no id while an earlier one has yet to commit", function()
    local locker = database:connect()
    finally(function()
      locker:close()
      database:sql "drop function stall cascade"
    end)
    locker:sql [[
      create function stall() returns trigger language plpgsql as 'begin perform pg_advisory_xact_lock(1); return new; end';
      create trigger stall after insert on documents for each row when (new.id = 1) execute function stall();
      select pg_advisory_lock(1)]]
    local pending = {}
    for index = 1, 2 do
      pending[index] = http.send(site:request(token, "POST /documents", "{}"))
      eventually(function()
        return database:sessions "wait_event_type = 'Lock'" == index
      end)
    end
    assert.equal("", ids "")
    locker:sql "select pg_advisory_unlock(1)"
    assert.same({ 201, 201 }, { pending[1]:response().status, pending[2]:response().status })
    assert.equal("1 2", ids "")
  end)

  it("lets one of many writers of a version win", function()
    call("POST /documents", "{}")
    local requests, statuses = {}, {}
    for index = 1, 30 do
      requests[index] =
        site:request(token, (index % 2 == 0 and "PUT" or "PATCH") .. " /documents/1?version=1", "{}")
    end
    for _, response in ipairs(http.all(requests)) do
      statuses[response.status] = (statuses[response.status] or 0) + 1
    end
    assert.same({ [200] = 1, [409] = 29 }, statuses)
    refuses(409, "another version", call "DELETE /documents/1?version=1")
    assert.equal(204, call("DELETE /documents/1?version=2").status)
  end)

  local function is_kept_from_others()
    local other = new_tenant()
    call("POST /documents", '{"mine":true}')
    for _, method in ipairs { "GET", "PUT", "PATCH", "DELETE" } do
      refuses(404, "no such document", call(method .. " /documents/1?version=1", "{}", other))
    end
    answers(200, '{"documents":[]}', call("GET /documents", nil, other))
    answers(200, '{"id":1,"body":{"mine":true},"version":1}', call "GET /documents/1")
  end

  it("keeps a tenant's documents from the others", is_kept_from_others)

  it("wants a token, and keeps only its hash", function()
    local hash = database:value "select encode(hash, 'hex') from tokens order by tenant_id desc limit 1"
    assert.equal(process.check({ "sha256sum", input = token }):match "%x+", hash)
    for _, wrong in ipairs { false, hash, token .. "0", "' or true --" } do
      local response = http.request(site:request(wrong or nil, "GET /documents"))
      refuses(401, "valid token", response)
      assert.equal("Bearer", response.headers["www-authenticate"])
    end
  end)

  it("refuses bad input, and says what is wrong", function()
    call("POST /documents", "{}")
    for _, case in ipairs {
      { "malformed at byte 6", "POST /documents", '{"a":}' },
      { "malformed at byte 1", "POST /documents", "" },
      { "must be a JSON object", "POST /documents", "[]" },
      { "not UTF%-8", "POST /documents", '{"a":"caf\233"}' },
      { "Unicode", "POST /documents", '{"a":"\\u0000"}' },
      { "invalid input", "POST /documents", '{"a":"\\ud800"}' },
      { "overflows", "POST /documents", '{"a":1e999999}' },
      { "stack depth", "POST /documents", '{"a":' .. ("["):rep(32000) .. ("]"):rep(32000) .. "}" },
      { "version must be", "PUT /documents/1", "{}" },
      { "version must be", "DELETE /documents/1?version=-1" },
      { "out of range", "GET /documents/99999999999999999999" },
      { "after must be", "GET /documents?after=1%20or%20true" },
      { "after needs one value", "GET /documents?after=1&after=2" },
      { "limit must be", "GET /documents?limit=101" },
      { "where must be", "GET /documents?where=1" },
    } do
      refuses(400, case[1], call(case[2], case[3]))
    end
    refuses(404, "no such path", call "GET /tenants")
    refuses(405, "no such method", call "DELETE /documents")
    assert.equal("1", ids "")
  end)

  it("refuses a document that is too large, or that an edit would make so", function()
    local function padded(key, size)
      return ('{"%s":"%s"}'):format(key, ("x"):rep(size - 8))
    end
    refuses(413, "64 kB", call("POST /documents", padded("a", 65537)))
    assert.equal(201, call("POST /documents", padded("a", 65536)).status)
    refuses(413, "64 kB", call("PATCH /documents/1?version=1", padded("b", 9)))

    local connection = assert(socket.connect("127.0.0.1", site.port))
    local head = "PUT /documents/1?version=1 HTTP/1.1\r\nHost: api\r\nTransfer-Encoding: chunked\r\n"
    local chunks = padded("c", 40000):gsub(".", "1\r\n%0\r\n")
    assert(connection:send(("%sAuthorization: Bearer %s\r\n\r\n%s0\r\n\r\n"):format(head, token, chunks)))
    assert.equal("HTTP/1.1 200 OK", connection:receive "*l")
    connection:close()
  end)

  it("gives every answer right to more tenants than connections, while its schema is migrated", function()
    database:sql [[insert into documents (tenant_id, id, body)
      select (select max(id) from tenants), n, json_build_object('n', n) from generate_series(1, 5000) n]]
    local load, reader = Load.start(site, 30), database:connect()
    finally(function()
      reader:close()
    end)
    local function run_until_it_says(child, words)
      load:run(function()
        return child:output():find(words) or not child:running()
      end)
      assert.matches(words, child:output())
    end
    load:run_for(500)

    -- A long transaction is in the first migrator's way, which is in the second's. Requests get past both.
    reader:sql "begin; select from documents limit 1"
    local first = site:migrate(2)
    run_until_it_says(first, "2: a table is in use")
    local second = site:migrate(2)
    run_until_it_says(second, "waiting for another migration")
    load:run_for(200)
    reader:sql "commit"
    assert.matches("2: add each document's size\nthe database is at version 2\n$", load:run_during(first))
    assert.equal(
      "waiting for another migration to end\nthe database is at version 2\n",
      load:run_during(second)
    )

    for version = 3, 4 do
      load:run_for(300)
      assert.matches("at version " .. version, load:run_during(site:migrate(version)))
    end
    load:run_for(300)

    -- The index is built while another migrator waits.
    reader:sql "begin isolation level repeatable read; select 1"
    first = site:migrate()
    load:run(function()
      return database:sessions "query like 'create index%' and wait_event_type = 'Lock'" == 1
        or not first:running()
    end)
    second = site:migrate()
    run_until_it_says(second, "waiting for another migration")
    reader:sql "commit"
    assert.equal("5: index the sizes\nthe database is at version 5\n", load:run_during(first))
    load:run_during(second)
    load:run_for(300)
    load:finish()

    assert.equal(
      0,
      database:number "select count(*) from documents where bytes is distinct from octet_length(body::text)"
    )
    assert.equal(
      "t",
      database:value "select indisvalid from pg_index where indexrelid = 'documents_by_size'::regclass"
    )
    assert.is_true(database:sessions "usename = 'tenant_api'" <= 20)
    database:sql "update documents set version = 9007199254740993 where body->>'n' = '5000'"
    local text = '{"id":5000,"body":{},"version":9007199254740994}'
    answers(200, text, call("PUT /documents/5000?version=9007199254740993", "{}"))
    for line in site.nginx:output():gmatch "[^\n]+" do
      assert(line:find "%[warn%]" or line:find "too large body", line)
    end
  end)

  it("refuses nobody for a lock that passes", function()
    local load, locker = Load.start(site, 60, "locked out"), database:connect()
    finally(function()
      locker:close()
    end)
    load:run_for(500)
    locker:sql "begin; lock documents"
    local ends = process.now() + 1.5
    load:run(function()
      return process.now() >= ends
    end)
    locker:sql "commit"
    load:run_for(500)
    load:finish()
  end)

  it("has a migrator that refuses a version which does not exist", function()
    local child = site:migrate "6"
    assert.equal(1, child:wait())
    assert.matches("^migrate: .*the version must be from 1 to 5\n$", child:output())
  end)

  it("answers 503 while the database is away, and then recovers", function()
    local locker = database:connect()
    locker:sql "begin; lock documents"
    local pending = http.send(site:request(token, "POST /documents", "{}"))
    eventually(function()
      return database:sessions "wait_event_type = 'Lock'" == 1
    end)
    site.server:stop "immediate"
    locker:close()
    for outcome, response in pairs { unknown = pending:response(), not_sent = call "GET /documents" } do
      refuses(503, "busy or away", response)
      assert.equal(outcome, cjson.decode(response.body).outcome)
      assert.matches("^[1-9]%d*$", response.headers["retry-after"])
    end
    site.server:start()
    eventually(function()
      assert.equal("", ids "")
    end)
  end)

  it("keeps tenants apart even if it is given the owner's login", function()
    database:sql "grant tenant_api to you"
    site.nginx:stop()
    site:serve "DATABASE_URL=$OWNER_URL"
    is_kept_from_others()
  end)
end)
