local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.nginx.kit"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local socket = require "socket"

describe("a trace function in nginx", function()
  local server

  setup(function()
    server = kit.start {
      expected = "the trace function failed",
      http = "lua_check_client_abort on;",
      init = [[
        local pool
        pool = assert(cistern.pool { url = url, name = "shop", max = 2, trace = function(span)
          local ctx = ngx.ctx
          if ctx.act then
            ctx.act(pool)
          end
          ctx.seen = (ctx.seen and ctx.seen .. ", " or "") .. span.sql
        end })]],
      locations = {
        ["/everywhere"] = [[
          local pool, done, in_timer = cistern.get "shop", require("ngx.semaphore").new(), nil
          assert(pool:transaction(function(tx) return tx:query "select 1" end))
          assert(ngx.thread.wait(ngx.thread.spawn(pool.query, pool, "select 2")))
          assert(coroutine.wrap(pool.query)(pool, "select 3"))
          ngx.timer.at(0, function()
            assert(pool:query "select 4")
            in_timer = ngx.ctx.seen
            done:post()
          end)
          assert(done:wait(30))
          reply { ngx.ctx.seen, in_timer }]],
        ["/busy"] = [[
          local pool, threads = cistern.get "shop", {}
          function ngx.ctx.act()
            assert(pool:query "select 0" and coroutine.wrap(pool.query)(pool, "select 0"))
          end
          for i = 1, 4 do
            threads[i] = ngx.thread.spawn(pool.query, pool, "select 1")
          end
          for i = 1, 4 do
            assert(ngx.thread.wait(threads[i]))
          end
          reply { ngx.ctx.seen }]],
        ["/raise"] = [[
          ngx.ctx.act = error
          reply(cistern.get("shop"):query "select 1 as n")]],
        ["/hang"] = [[
          function ngx.ctx.act(pool) pool:query "select from gate" end
          cistern.get("shop"):query "select 1"]],
        ["/hang_nested"] = [[
          function ngx.ctx.act(pool) coroutine.wrap(pool.query)(pool, "select from gate") end
          cistern.get("shop"):query "select 1"]],
        ["/sibling"] = [[
          local semaphore = require "ngx.semaphore"
          local pool, entered, go_on = cistern.get "shop", semaphore.new(), semaphore.new()
          function ngx.ctx.act()
            ngx.ctx.act = nil
            entered:post()
            coroutine.wrap(go_on.wait)(go_on, 30)
          end
          local thread = ngx.thread.spawn(pool.query, pool, "select 1")
          assert(entered:wait(30) and pool:query "select 2")
          go_on:post()
          assert(ngx.thread.wait(thread))
          reply { ngx.ctx.seen }]],
        ["/plain"] = [[
          assert(cistern.get("shop"):query "select 1")
          reply { ngx.ctx.seen }]],
      },
    }
  end)
  teardown(kit.stop)

  it("has the ngx.ctx of its request or timer", function()
    assert.same(
      { "begin, select 1, commit, transaction, select 2, select 3", "select 4" },
      server:json "/everywhere"
    )
  end)

  it("may query its own pool from several light threads", function()
    assert.same({ "select 1, select 1, select 1, select 1" }, server:json "/busy")
  end)

  it("may raise in every request, and is logged once", function()
    for _ = 1, 5 do
      assert.same({ { n = 1 } }, server:json "/raise")
    end
    assert.equal(1, #server:problems())
  end)

  it("hides no other request's or light thread's span while it waits in a coroutine", function()
    kit.close_gate()
    local pending = server:send "/hang_nested"
    kit.await_at_gate(1)
    assert.same({ "select 1" }, server:json "/plain")
    pending:abort()
    kit.await_at_gate(0)
    kit.open_gate()
    assert.same({ "select 2, select 1" }, server:json "/sibling")
  end)

  it("goes on for later requests after one was dropped inside it", function()
    kit.close_gate()
    local pending = server:send "/hang"
    kit.await_at_gate(1)
    pending:abort()
    kit.await_at_gate(0)
    for _ = 1, 5 do
      assert.same({ "select 1" }, server:json "/plain")
    end
  end)
end)

describe("the OpenTelemetry example", function()
  local EXAMPLE = paths.root .. "/examples/opentelemetry/"
  local TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
  local HEADER = ("00-%s-%s-01"):format(TRACE, PARENT)
  local MORE = [[
    location = /more { content_by_lua_block {
      local pool = require("cistern").get "default"
      local pg = require("cistern.pgmoon").new { pool = pool, client = "lapis" }
      assert(pg:connect() and pg:query "INSERT INTO notes SELECT length('secret') RETURNING n")
      pg:query "select 'secret'::int"
      pool:query("select $1", print)
      pool:batch("insert into notes values ($1)", { { 1 }, { 2 } })
      ngx.print(pool:query("select current_query() as q" .. require("otel").comment())[1].q)
    } }
    location = /names { content_by_lua_block {
      local pool = require("cistern").get "default"
      pool:query "update only notes set n = n"
      pool:query "select n is distinct from n from notes"
      pool:query 'select from "my notes"'
      pool:query 'select from public."notes"'
    } }
    location = /gate { content_by_lua_block {
      require("cistern").get("default"):with({ client = "caf\233" }):query "select from gate"
    } }]]
  local collector, server

  setup(function()
    collector = nginx.start {
      init = "package.loaded.posts = {}",
      http = "client_body_buffer_size 1m;",
      locations = {
        ["/v1/traces"] = [[
          assert(ngx.var.request_method == "POST" and ngx.var.content_type == "application/json")
          ngx.req.read_body()
          table.insert(package.loaded.posts, ngx.req.get_body_data())
          ngx.print "{}"]],
        ["/take"] = [[
          ngx.print("[", table.concat(package.loaded.posts, ","), "]")
          package.loaded.posts = {}]],
      },
    }
    -- The example's own nginx.conf, moved to a free port and a temporary prefix.
    server = nginx.start {
      config = files
        .read(EXAMPLE .. "nginx.conf")
        :gsub("load_module[^\n]+", "")
        :gsub("daemon off;", "${modules} ${user} %0")
        :gsub("stderr warn", "stderr notice")
        :gsub("8080;", "${port}; ${server}")
        :gsub('lua_package_path "[^"]+"', 'lua_package_path "${lua_path}"')
        :gsub('lua_package_cpath "[^"]+"', 'lua_package_cpath "${lua_cpath}"')
        :gsub("%.%./%.%./build/", "")
        :gsub("(init_by_lua_block %b{})", function(block)
          return block:sub(1, -2) .. 'assert(require("cistern").get "default":query "select 1") }'
        end)
        :gsub('service = "example",', "%0 interval = 0.02,"),
      server = MORE,
      lua_path = EXAMPLE .. "?.lua",
      env = { DATABASE_URL = kit.database.url, OTEL_EXPORTER_OTLP_ENDPOINT = collector.url },
    }
  end)

  teardown(function()
    server:stop "QUIT"
    collector:stop()
  end)

  local function get(path, traceparent)
    local response = server:get(path, { headers = { traceparent = traceparent } })
    assert.equal(200, response.status)
    return response.body
  end

  local function by_key(attributes)
    local values = {}
    for _, attribute in ipairs(attributes) do
      values[attribute.key] = attribute.value.stringValue or tonumber(attribute.value.intValue)
    end
    return values
  end

  local function await_spans(count)
    local spans = {}
    eventually(function()
      for _, post in ipairs(collector:json "/take") do
        assert.same({ ["service.name"] = "example" }, by_key(post.resourceSpans[1].resource.attributes))
        for _, span in ipairs(post.resourceSpans[1].scopeSpans[1].spans) do
          spans[#spans + 1], span.attributes = span, by_key(span.attributes)
        end
      end
      return #spans >= count
    end)
    assert.equal(count, #spans)
    return spans
  end

  it("exports a transaction and its statements under the request's traceparent", function()
    local before = socket.gettime()
    get("/tables", HEADER)
    local after, spans = socket.gettime(), await_spans(4)
    local whole = spans[4]
    assert.same({ "transaction", PARENT, 1 }, { whole.name, whole.parentSpanId, whole.kind })
    for i, name in ipairs { "begin", "select pg_tables", "commit" } do
      local span = spans[i]
      assert.same({ name, TRACE, whole.spanId, 3 }, { span.name, span.traceId, span.parentSpanId, span.kind })
      assert.matches("^" .. ("%x"):rep(16) .. "$", span.spanId)
      local from, to = tonumber(span.startTimeUnixNano) / 1e9, tonumber(span.endTimeUnixNano) / 1e9
      assert.is_true(before < from and from < to and to < after)
    end
    assert.same({
      ["db.system.name"] = "postgresql",
      ["db.namespace"] = kit.database.database,
      ["db.query.text"] = "select tablename from pg_tables where schemaname = $1",
      ["db.query.summary"] = "select pg_tables",
      ["db.operation.name"] = "SELECT",
      ["db.response.returned_rows"] = 2,
      ["db.client.connection.pool.name"] = "default",
      ["server.address"] = kit.database.host,
      ["server.port"] = kit.database.port,
      ["cistern.wait_us"] = 0,
    }, spans[2].attributes)
  end)

  it("exports failures, batches and the adapter's statements, and no value", function()
    assert.equal(("select current_query() as q /*traceparent='%s'*/"):format(HEADER), get("/more", HEADER))
    local spans, found = await_spans(5), {}
    for i, span in ipairs(spans) do
      local has = span.attributes
      found[i] = { span.name, span.status, has["error.type"], has["db.response.status_code"] }
    end
    assert.same({
      { "INSERT notes" },
      { "select", { code = 2 }, "22P02", "22P02" },
      { "select", { code = 2 }, "invalid" },
      { "BATCH insert notes" },
      { "select" },
    }, found)
    assert.equal("INSERT INTO notes SELECT length(?) RETURNING n", spans[1].attributes["db.query.text"])
    assert.equal(2, spans[4].attributes["db.operation.batch.size"])
    assert.not_matches("secret", cjson.encode(spans))
  end)

  it("passes over a query in init", function()
    assert.not_matches("trace function failed", server:log())
  end)

  it("names a span after its table only where that is plain", function()
    get("/names", HEADER)
    local names = {}
    for i, span in ipairs(await_spans(4)) do
      names[i] = span.name
    end
    assert.same({ "update notes", "select notes", "select", 'select public."notes"' }, names)
  end)

  it("skips a request that is not sampled, and starts a trace for a header that is not valid", function()
    get("/tables", (HEADER:gsub("01$", "00")))
    for _, header in ipairs { HEADER .. "*/", HEADER:upper(), (HEADER:gsub(PARENT, ("0"):rep(16))) } do
      assert.equal("select current_query() as q", get("/more", header))
      local spans = await_spans(5)
      assert.is_nil(spans[1].parentSpanId)
      assert.not_equal(TRACE, spans[1].traceId)
      assert.equal(spans[1].traceId, spans[5].traceId)
    end
    assert.same({}, server:problems())
  end)

  it("exports what an old worker finishes after a reload, and only UTF-8", function()
    kit.close_gate()
    local pending = server:send "/gate"
    kit.await_at_gate(1)
    server:reload()
    kit.open_gate()
    assert.equal(200, pending:response().status)
    assert.equal("caf?", await_spans(1)[1].attributes["cistern.client"])
  end)

  it("goes on serving while the collector is down", function()
    collector:stop()
    get("/tables", HEADER)
    eventually(function()
      return server:log():find "otlp: dropped %d+ spans"
    end)
    get("/tables", HEADER)
  end)
end)
