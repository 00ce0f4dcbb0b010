local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local model = require "cistern.simulate.model"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local search = require "cistern.tune.search"

describe("the search for a size", function()
  local function explore(throughput, limit, processes)
    local tried = {}
    local curve = search.run(function(size)
      tried[#tried + 1] = size
      return { connections = size, throughput = throughput(size) }
    end, limit)
    assert.is_true(#tried > 0 and #tried <= search.steps(limit))
    return search.advise(curve, processes or 1), tried
  end

  local function level_from(knee)
    return function(size)
      return math.min(size, knee) * 100
    end
  end

  it("stops doubling on a plateau, and narrows down to its start", function()
    local advice, tried = explore(level_from(12), 1024)
    assert.same({ 1, 2, 4, 8, 16, 32, 64, 12, 10, 11 }, tried)
    assert.same({ 8, 12, false }, { advice.min, advice.max, advice.still_rising })
  end)

  it("finds a sharp peak between two doublings", function()
    local advice = explore(function(size)
      return size <= 20 and size * 100 or 2000 / (1 + (size - 20) / 10)
    end, 128)
    assert.equal(20, advice.max)
  end)

  it("recommends one connection when more only hurt", function()
    local advice, tried = explore(function(size)
      return 1000 / math.sqrt(size)
    end, 64)
    assert.same({ 1, 2, 4 }, tried)
    assert.same({ 1, 1 }, { advice.min, advice.max })
  end)

  it("is not stopped by one slow measurement", function()
    local advice = explore(function(size)
      return size == 4 and 190 or size * 100
    end, 50)
    assert.same({ 50, true }, { advice.max, advice.still_rising })
  end)

  it("divides the size among processes", function()
    local advice = explore(level_from(16), 64, 5)
    assert.same({ 1, 4, 16 }, { advice.min, advice.max, advice.total })
  end)
end)

describe("cistern tune", function()
  local database = postgres.shared()
  local directory

  before_each(function()
    directory = process.directory "tune"
  end)
  after_each(function()
    eventually(function()
      return database:sessions "application_name like '%tune%'" == 0
    end)
  end)

  local function tune(url, ...)
    local script = paths.root .. "/lua/bin/cistern"
    return process.run(
      process.lua { directory = directory, script, "tune", "--duration=50ms", "--url", url, ... }
    )
  end

  it("only reads by default, plots the curve and saves a model", function()
    local url = database:url_with { options = "-cdefault_transaction_read_only=on" }
    local run = tune(url, "--limit=2", "--report=curve.html")
    assert.same({ 0, "" }, { run.status, run.errors })
    assert.matches("\n2 +[%d,.]+ +[%d.]+ m?s  #+", run.output)
    assert.matches("Recommended: min = %d, max = %d", run.output)
    assert.matches("<h2>Throughput", files.read(directory .. "/curve.html"))
    local saved = assert(model.read(directory .. "/cistern-model.json"))
    assert.equal(2, #saved.curve)
    assert.is_true(saved.connect_time > 0 and saved.max_connections > 2)
  end)

  it("runs the user's SQL with random parameters, on as many connections as it says", function()
    database:sql "create table seen (n int, pid int)"
    local sql = "insert into seen select $1, pg_backend_pid() from pg_sleep(0.01)"
    local run = tune(database.url, "--sql", sql, "--random=3..5", "--limit=4", "--json", "--no-save")
    local curve = cjson.decode(run.output).curve
    assert.equal("3 5", database:value "select min(n) || ' ' || max(n) from seen")
    assert.equal(curve[#curve].connections, database:number "select count(distinct pid) from seen")
    for _, point in ipairs(curve) do
      assert.is_true(point.latency >= 0.01 and point.throughput > 0)
    end
    assert.is_nil(io.open(directory .. "/cistern-model.json"))
  end)

  it("runs a transaction from a file", function()
    database:sql "create table orders (n int)"
    local file =
      process.file("order.sql", "\239\187\191begin;\r\ninsert into orders values (1);\r\ncommit;\r\n")
    assert.equal(0, tune(database.url, "--file", file, "--limit=1").status)
    assert.is_true(database:number "select count(*) from orders" >= 3)
  end)

  for _, mode in ipairs { "--json", "--atomic" } do
    it("binds each request's values in every statement of its transaction, with " .. mode, function()
      database:sql "drop table if exists steps; create table steps (step int, a int, b int, tx xid8, sent text)"
      local sql = [[begin; -- no $3; in a comment
        insert into steps values (1, $1, $2, pg_current_xact_id(), current_query());
        insert into steps select 2, $1, $2, pg_current_xact_id(), current_query() where $2::int > 0 and '$4;' <> '';
        select $2::int;
        commit;]]
      local run = tune(database.url, "--sql", sql, "--random=1000..9999", "--random=1..9", "--limit=2", mode)
      assert.same({ 0, "" }, { run.status, run.errors })
      assert.is_true(database:number "select count(distinct a) from steps" >= 3)
      local torn = [[select count(*) from (select from steps group by tx having count(*) <> 2
        or count(distinct (a, b)) <> 1 or min(a) < 1000 or max(b) > 9 or not bool_and(sent like '%, $1, $2, %')) t]]
      assert.equal(0, database:number(torn))
    end)
  end

  it("counts a transaction that fails midway as failed, and keeps none of it", function()
    database:sql "create table kept (n int)"
    local sql = "begin; insert into kept values ($1); select 1 / ($1::int - 1); commit"
    local run = tune(database.url, "--sql", sql, "--random=1..1", "--limit=2")
    assert.same({ 2, 0 }, { run.status, database:number "select count(*) from kept" })
    assert.matches("division by zero", run.errors)
  end)

  it("refuses a transaction that does not fit its parameters, or does not end", function()
    for sql, message in pairs {
      ["begin; select $1::int, $2::int; commit"] = "has $2, and --random is given 1 time",
      ["begin; select 1; commit"] = "the SQL has no $1",
      ["begin; select $1::int"] = "does not end it",
      ["begin isolation level serializable; select $1::int; commit"] = "--atomic takes a plain BEGIN",
    } do
      assert.matches(message, tune(database.url, "--sql", sql, "--random=1..2", "--atomic").errors, 1, true)
    end
  end)

  it("leaves some of a role's connections free", function()
    local role = database:value "select current_database() || '_few'"
    database:sql(("create role %s login password 'few' connection limit 3"):format(role))
    local result = cjson.decode(tune(database:url_with { user = role, password = "few" }, "--json").output)
    assert.equal(2, result.curve[#result.curve].connections)
  end)

  it("names the cause when the SQL fails, and keeps an earlier model", function()
    local path = files.write(directory .. "/cistern-model.json", "earlier")
    local run = tune(database.url, "--sql", "select * from nowhere")
    assert.equal(2, run.status)
    assert.matches('"nowhere" does not exist', run.errors)
    assert.equal("earlier", files.read(path))
  end)

  it("does not write its report over its model", function()
    local run = tune(database.url, "--save=both", "--report=both")
    assert.equal(2, run.status)
    assert.matches("would overwrite the model", run.errors)
  end)

  it("names the cause when it cannot connect, without the password", function()
    local run = tune(("postgresql://app:s3cret@127.0.0.1:%d/shop"):format(process.free_port()))
    assert.equal(2, run.status)
    assert.matches("refused", run.errors)
    assert.not_matches("s3cret", run.errors)
  end)
end)
