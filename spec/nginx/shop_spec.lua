local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local http = require "spec.support.http"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local testing = require "cistern.policy.testing"

local SHOP = paths.root .. "/examples/shop/"

-- The example's own nginx.conf, moved to a free port and a temporary prefix.
local function start_shop(database, overrides)
  local config = files
    .read(SHOP .. "nginx.conf")
    :gsub("load_module[^\n]+", "")
    :gsub("daemon off;", "${modules} ${user} %0")
    :gsub("worker_processes 2", "worker_processes ${workers}")
    :gsub("8080", "${port}")
    :gsub('lua_package_path "[^"]+"', 'lua_package_path "${lua_path}"')
    :gsub('lua_package_cpath "[^"]+"', 'lua_package_cpath "${lua_cpath}"')
    :gsub("%.%./%.%./build/", "")
    :gsub("%.init%(%)", (".init(%s)"):format(overrides))
  return nginx.start {
    config = config,
    workers = 1,
    lua_path = SHOP .. "?.lua",
    env = { DATABASE_URL = database.url },
    files = {
      ["locations.conf"] = files.read(SHOP .. "locations.conf"),
      ["festival.lua"] = files.read(SHOP .. "festival.lua"),
    },
  }
end

local function checkout(server, form)
  return { url = server.url .. "/checkout", method = "POST", body = form }
end

describe("the example shop", function()
  local database, server

  setup(function()
    database = postgres.shared()
    database:sql(files.read(SHOP .. "schema.sql"))
    server = start_shop(database, '{ acquire_timeout = "30s", query_timeout = "30s" }')
  end)

  teardown(function()
    assert.same({}, server:problems())
    server:stop()
  end)

  it("has the console and its metrics", function()
    assert.matches("<title>cistern</title>", server:text "/cistern/")
    assert.matches('cistern_limit_connections{pool="shop"} 40', server:text "/cistern/metrics")
  end)

  it("lists a page of items", function()
    local items = server:json("/items?from=41").items
    assert.equal(20, #items)
    assert.same({ id = 41, name = "Shirt no. 41", price = "5.95", in_stock = 100 }, items[1])
    assert.equal(404, server:get("/items?from=1001").status)
  end)

  it("takes stock and writes an order", function()
    local response = http.request(checkout(server, "item=1&quantity=3"))
    assert.equal(201, response.status)
    assert.equal("17.85", cjson.decode(response.body).order.total)
    assert.equal(97, database:number "select units from stock where item_id = 1")
  end)

  it("renders the sales report on a worker thread", function()
    database:sql "update items set name = '<b>Cups & mugs' where id = 900"
    assert.equal(201, http.request(checkout(server, "item=900&quantity=2")).status)
    local row = "<td>900</td><td>&lt;b&gt;Cups &amp; mugs</td><td>2</td><td>49.90</td>"
    assert.matches(row, server:text "/report?days=7", 1, true)
    assert.equal(400, server:get("/report?days=0").status)
  end)

  it("never sells more than it has", function()
    local requests, statuses = {}, {}
    for index = 1, 40 do
      requests[index] = checkout(server, "item=2&quantity=3")
    end
    for _, response in ipairs(http.all(requests)) do
      statuses[response.status] = (statuses[response.status] or 0) + 1
    end
    assert.same({ [201] = 33, [409] = 7 }, statuses)
    assert.equal(1, database:number "select units from stock where item_id = 2")
    assert.equal(99, database:number "select sum(quantity) from orders where item_id = 2")
  end)

  it("keeps one item's buyers in the pool, and serves the others meanwhile", function()
    local locker, requests = database:connect(), {}
    finally(function()
      locker:close()
    end)
    locker:sql "begin; update stock set units = units where item_id = 4"
    for index = 1, 40 do
      requests[index] = checkout(server, "item=4")
    end
    local responses = http.all(requests, function()
      eventually(function()
        return database:sessions "wait_event_type = 'Lock'" == 2
      end)
      assert.equal(201, http.request(checkout(server, "item=5")).status)
      assert.equal(200, server:get("/items").status)
      assert.equal(2, database:sessions "wait_event_type = 'Lock'")
      locker:sql "commit"
    end)
    assert.equal(201, responses[40].status)
    assert.equal(60, database:number "select units from stock where item_id = 4")
  end)

  it("has nothing in stock of an item that does not exist", function()
    assert.equal(409, http.request(checkout(server, "item=1001")).status)
  end)

  it("has a policy that opens every connection before the sale, and few at other times", function()
    local pool =
      assert(testing.pool(SHOP .. "festival.lua", { max = 24, limit = 40, timezone = "Asia/Shanghai" }))
    pool:at("2026-11-10 23:00", { arrival_rate = 50 })
    assert.equal(4, pool.min)
    pool:at("2026-11-10 23:59", { arrival_rate = 50 })
    assert.same({ 24, 24 }, { pool.min, pool.max })
  end)

  it("refuses bad input, and says what is wrong", function()
    for form, cause in pairs {
      [""] = "item",
      ["item=1%20or%201=1"] = "item",
      ["item=99999999999"] = "item",
      ["item=1&item=2"] = "item",
      ["item=1&quantity=0"] = "quantity",
      ["item=1&quantity=1.5"] = "quantity",
    } do
      local response = http.request(checkout(server, form))
      assert.equal(400, response.status)
      assert.matches(cause .. " must be", response.body)
    end
    assert.equal(400, server:get("/items?from=x").status)
    assert.equal(405, server:get("/checkout").status)
  end)

  it("answers 503 with Retry-After when the pool refuses", function()
    local full =
      start_shop(database, '{ policy = false, min = 1, max = 1, max_waiting = 0, query_timeout = "30s" }')
    local locker = database:connect()
    finally(function()
      locker:close()
      full:stop()
    end)
    eventually(function()
      return full:get("/items").status == 200
    end)
    locker:sql "begin; update stock set units = units where item_id = 3"
    local blocked = http.send(checkout(full, "item=3"))
    eventually(function()
      return database:sessions "wait_event_type = 'Lock'" == 1
    end)
    local refused = full:get "/items"
    assert.equal(503, refused.status)
    assert.equal("overloaded", cjson.decode(refused.body).code)
    assert.matches("^[1-9]%d*$", refused.headers["retry-after"])
    locker:sql "commit"
    assert.equal(201, blocked:response().status)
  end)
end)

describe("the demo", function()
  local database

  local function demo(env)
    return process.lua { SHOP .. "demo/run.lua", runtime = "lua5.4", env = env, merge = true }
  end

  local function schemas()
    return database:number "select count(*) from pg_namespace where nspname like 'cistern_demo%'"
  end

  setup(function()
    database = postgres.start()
  end)

  it("runs in a schema of its own, compares four pools and checks the books", function()
    local result = process.run(demo { DATABASE_URL = database.url, DEMO_SECONDS = "0.5" })
    assert.equal(0, result.status, result.output)
    for _, name in ipairs { "a first%-come pool", "cistern's defaults", "keys and atomic", "and a policy" } do
      assert.matches("\n| " .. name .. " +| +[1-9]", result.output)
    end
    assert.matches("a proxy adds a round trip", result.output)
    assert.matches("Console: +http://127.0.0.1:%d+/cistern/", result.output)
    assert.matches("Stock and orders add up: [1-9]", result.output)
    assert.equal(0, schemas())
  end)

  it("fails when stock goes missing", function()
    local shop = database:create_database "thieves"
    shop:sql [[
      create function steal() returns event_trigger language plpgsql as
        'begin update stock set units = units - 1 where item_id = 500; end';
      create event trigger steal on ddl_command_end when tag in ('CREATE TABLE AS') execute function steal()]]
    local result = process.run(demo { DATABASE_URL = shop.url, DEMO_SECONDS = "0.5" })
    assert.equal(1, result.status)
    assert.matches("stock and orders DO NOT add up: .* 1 items miscounted", result.output)
  end)

  it("refuses a length that is not a number", function()
    local result = process.run(demo { DATABASE_URL = database.url, DEMO_SECONDS = "soon" })
    assert.equal(1, result.status)
    assert.matches("DEMO_SECONDS must be a number", result.output)
  end)

  it("clears up on Ctrl-C", function()
    local child = process.spawn(demo { DATABASE_URL = database.url, DEMO_SECONDS = "6" })
    child:await(function()
      return child:output():find "\n23:59:"
    end)
    assert.equal(1, schemas())
    local started = process.children_of(child.pid)
    assert.is_true(#started > 0)
    assert.equal(130, child:stop "INT")
    assert.equal(0, schemas())
    for _, pid in ipairs(started) do
      assert.is_nil(io.open("/proc/" .. pid))
    end
  end)

  it("says why it cannot use DATABASE_URL, without the password", function()
    local result = process.run(demo { DATABASE_URL = "postgresql://shop:hunter2@[127.0.0.1/shop" })
    assert.equal(1, result.status)
    assert.matches("\ndemo: .*url", result.output:lower())
    assert.not_matches("hunter2", result.output)
  end)
end)
