-- A handler can end, or be stuck, while its request goes on. The collector is stopped, so it cannot help.

local kit = require "spec.nginx.kit"

local INIT_WORKER = [[
  assert(cistern.pool { name = "shop", url = url, min = 2, max = 2, query_timeout = 3600, acquire_timeout = 3600 })
  require("cistern.pgmoon").install { pool = cistern.get "shop" }
  collectgarbage "stop"]]

local WORK = [[
local pool = require("cistern").get "shop"
local work, holders = {}, {}
local TOUCH = "update notes set n = n + 1"

function holders.transaction(finish)
  pool:transaction(function(conn) assert(conn:query(TOUCH)) finish() end)
end
function holders.batch(finish)
  local count = 0
  pool:batch("update notes set n = n + $1", function()
    count = count + 1
    return count < 3000 and { 1 } or finish()
  end)
end
function holders.coroutine(finish) coroutine.wrap(holders.transaction)(finish) end
function holders.dropped(finish)
  coroutine.wrap(holders.transaction)(coroutine.yield)
  finish()
end
function holders.thread(finish)
  local holding = require("ngx.semaphore").new()
  ngx.thread.spawn(function()
    pool:transaction(function(conn)
      assert(conn:query(TOUCH))
      holding:post()
      conn:query "select pg_sleep(3600)"
    end)
  end)
  assert(holding:wait(60))
  finish()
end
function holders.leased_transaction(finish)
  ngx.ctx.conn = assert(pool:acquire())
  ngx.ctx.conn:transaction(function(conn) assert(conn:query(TOUCH)) finish() end)
end
function holders.lease(finish)
  ngx.ctx.conn = assert(pool:acquire())
  assert(ngx.ctx.conn:script("begin; " .. TOUCH))
  finish()
end
function holders.adapter(finish)
  local pg = require("pgmoon").new {}
  ngx.ctx.pg = pg
  assert(pg:connect() and pg:query "begin" and pg:query(TOUCH))
  finish()
end

function work.hold(finish) holders[ngx.var.arg_holder](finish) end

function work.follow()
  local rows, message, code = pool:query("select n from notes for update " .. (ngx.var.arg_how or ""))
  ngx.status = 200
  ngx.print(require("cjson").encode { n = rows and rows[1].n, message = message, code = code })
end

-- Each has the row's lock for longer than a caller is given the benefit of the doubt, while another thread waits for it.
local healthy = {}
local function in_helper(body, ...) return select(2, assert(ngx.thread.wait(ngx.thread.spawn(body, ...)))) end
local function while_followed(pause, finish)
  local follower = ngx.thread.spawn(work.follow)
  pause()
  assert(finish())
  ngx.thread.wait(follower)
end
local function sleep() ngx.sleep(1.5) end

function healthy.lent_to_a_thread()
  local conn = assert(pool:acquire())
  assert(in_helper(conn.script, conn, "begin; " .. TOUCH))
  while_followed(sleep, function() return conn:query "commit" end)
end
function healthy.taken_by_a_thread()
  local conn = in_helper(function()
    local conn = assert(pool:acquire())
    return conn:script("begin; " .. TOUCH) and conn
  end)
  while_followed(sleep, function() return conn:query "commit" end)
end
function healthy.lent_to_a_subrequest()
  work.conn = assert(pool:acquire())
  ngx.location.capture "/borrow"
  while_followed(sleep, function() return work.conn:query "commit" end)
end
function healthy.after_a_wait_for_either()
  local follower
  assert(pool:transaction(function(conn)
    assert(conn:query(TOUCH))
    follower = ngx.thread.spawn(work.follow)
    ngx.thread.wait(follower, ngx.thread.spawn(function() ngx.sleep(0.01) end))
    sleep()
  end))
  ngx.thread.wait(follower)
end
function healthy.in_a_sibling_subrequest()
  local _, followed = ngx.location.capture_multi { { "/capturing" }, { "/follow-later" } }
  ngx.print(followed.body)
end
function healthy.resumed_after_its_handler_returned()
  local resume = coroutine.wrap(function()
    return pool:transaction(function(conn) assert(conn:query(TOUCH)) coroutine.yield() end)
  end)
  resume()
  ngx.thread.spawn(while_followed, sleep, resume)
end
work.healthy = healthy
return work]]

local SERVER = [[
  location @named { content_by_lua_block { require("work").follow() } }
  location = /error_page {
    error_page 418 = @named;
    content_by_lua_block { require("work").hold(function() ngx.exit(418) end) }
  }
  location = /error {
    error_page 500 = @named;
    content_by_lua_block { require("work").hold(function() error "on purpose" end) }
  }
  location = /access {
    access_by_lua_block { require("work").hold(function() ngx.exit(ngx.OK) end) }
    content_by_lua_block { require("work").follow() }
  }
  location = /jump {
    rewrite_by_lua_block { require("work").hold(function() ngx.req.set_uri("/follow", true) end) }
  }
  location = /phases {
    access_by_lua_block {
      ngx.ctx.conn = assert(require("cistern").get("shop"):acquire())
      assert(ngx.ctx.conn:script "begin; update notes set n = n + 1")
    }
    content_by_lua_block {
      require("cistern").sleep(0.2)
      assert(ngx.ctx.conn:query "commit")
      require("work").follow()
    }
    log_by_lua_block { if ngx.var.arg_release then ngx.ctx.conn:release() end }
  }]]

local LOCATIONS = {
  ["/follow"] = "require('work').follow()",
  ["/exec"] = "require('work').hold(function() ngx.exec('/follow', ngx.var.args) end)",
  ["/named"] = "require('work').hold(function() ngx.exec '@named' end)",
  ["/exit"] = "require('work').hold(function() ngx.exit(200) end)",
  ["/subrequest"] = "ngx.location.capture('/exit', { args = ngx.var.args }) require('work').follow()",
  ["/kill"] = [[
    local holding = require("ngx.semaphore").new()
    local thread = ngx.thread.spawn(require("work").hold, function() holding:post() cistern.sleep(3600) end)
    assert(holding:wait(60))
    assert(ngx.thread.kill(thread))
    require("work").follow()]],
  ["/inside"] = "require('work').hold(function() require('work').follow() ngx.exit(200) end)",
  ["/capture"] = "require('work').hold(function() ngx.print(ngx.location.capture('/follow').body) ngx.exit(200) end)",
  ["/await"] = "require('work').hold(function() ngx.thread.wait(ngx.thread.spawn(require('work').follow)) ngx.exit(200) end)",
  ["/generator"] = [[
    local next_step = coroutine.wrap(function()
      return cistern.get("shop"):transaction(function(conn)
        assert(conn:query "update notes set n = n + 1")
        coroutine.yield()
      end)
    end)
    ngx.thread.wait(ngx.thread.spawn(function() next_step() end))
    cistern.sleep(0.2)
    assert(next_step())
    require("work").follow()]],
  ["/killed-on-a-lease"] = [[
    local conn, holding = assert(cistern.get("shop"):acquire()), require("ngx.semaphore").new()
    local thread = ngx.thread.spawn(function()
      conn:transaction(function() holding:post() cistern.sleep(3600) end)
    end)
    assert(holding:wait(60))
    assert(ngx.thread.kill(thread))
    local _, message, code = conn:transaction(function() return conn:query "update notes set n = 5" end)
    conn:release()
    reply { message = message, code = code }]],
  ["/healthy"] = "require('work').healthy[ngx.var.arg_case]()",
  ["/borrow"] = "assert(require('work').conn:script 'begin; update notes set n = n + 1')",
  ["/slow"] = "ngx.sleep(1.5)",
  ["/capturing"] = [[
    assert(cistern.get("shop"):transaction(function(conn)
      assert(conn:query "update notes set n = n + 1")
      ngx.shared.flags:set("held", true)
      ngx.location.capture "/slow"
    end))]],
  ["/follow-later"] = "while not ngx.shared.flags:get 'held' do ngx.sleep(0.005) end require('work').follow()",
  ["/killed-inside"] = [[
    local _, _, _, details = cistern.get("shop"):transaction(function(conn)
      local count, half_way = 0, require("ngx.semaphore").new()
      local thread = ngx.thread.spawn(conn.batch, conn, "update notes set n = n + $1", function()
        count = count + 1
        return count < 3000 and { 1 } or half_way:post() and ngx.sleep(3600)
      end)
      assert(half_way:wait(60))
      assert(ngx.thread.kill(thread))
    end)
    reply(details)]],
  ["/killed-reader"] = [[
    local stream = assert(cistern.get("shop"):stream "select generate_series(1, 3000000)")
    local thread = ngx.thread.spawn(function() while stream:next() do end end)
    assert(ngx.thread.kill(thread))
    reply { code = select(3, stream:next()) }]],
  ["/killed-statement"] = [[
    local conn = assert(cistern.get("shop"):acquire())
    assert(conn:query "begin")
    assert(ngx.thread.kill(ngx.thread.spawn(conn.query, conn, "select pg_sleep(3600)")))
    assert(conn:query "rollback")
    reply { state = conn:state() }
    conn:release()]],
  ["/shared"] = [[
    local work = require "work"
    work.pg = work.pg or require("pgmoon").new {}
    work.connected = work.connected or assert(work.pg:connect())
    for sql in ngx.unescape_uri(ngx.var.arg_sql or ""):gmatch "[^;]+" do assert(work.pg:query(sql)) end
    if ngx.var.arg_next then
      while not ngx.shared.flags:get "go" do ngx.sleep(0.005) end
      return ngx.exec("/shared", "sql=" .. ngx.var.arg_next)
    end]],
  ["/shared-below"] = [[
    ngx.location.capture("/shared", { args = { sql = "insert into notes values (7)" } })
    ngx.shared.flags:set("go", true)]],
  ["/foreign"] = [[
    local _, rows, message = coroutine._resume(coroutine._create(function()
      return cistern.get("shop"):query "select 1"
    end))
    reply { rows = rows, message = message }]],
}

describe("in nginx", function()
  local server

  setup(function()
    server = kit.start {
      init_worker = INIT_WORKER,
      files = { ["work.lua"] = WORK },
      locations = LOCATIONS,
      server = SERVER,
      http = "lua_shared_dict flags 64k;",
      expected = "on purpose",
    }
  end)
  teardown(kit.stop)
  before_each(function()
    kit.await_stats { busy = 0 }
    kit.database:sql "truncate notes; insert into notes values (0)"
  end)

  for _, way in ipairs { "exec", "named", "error_page", "error", "access", "jump", "subrequest", "kill" } do
    for _, holder in ipairs { "transaction", "batch", "coroutine", "dropped", "thread", "leased_transaction" } do
      -- A killed thread's children, and what it has let yield, are still the request's to run.
      if way ~= "kill" or holder ~= "dropped" and holder ~= "thread" then
        it(("the handler after %s finds the %s rolled back"):format(way, holder), function()
          assert.same({ n = 0 }, server:json(("/%s?holder=%s&how=nowait"):format(way, holder)))
        end)
      end
    end
  end

  for _, way in ipairs { "exec", "error_page", "subrequest", "kill" } do
    for _, holder in ipairs { "lease", "adapter" } do
      it(("the handler after %s gets a lock that was left on a %s"):format(way, holder), function()
        assert.same({ n = 0 }, server:json(("/%s?holder=%s"):format(way, holder)))
      end)
    end
  end

  for _, case in ipairs {
    "inside?holder=dropped",
    "inside?holder=coroutine",
    "inside?holder=adapter",
    "capture?holder=transaction",
    "await?holder=transaction",
    "access?holder=lease",
  } do
    it("a caller that waits on its own request is told so: " .. case, function()
      local reply = server:json("/" .. case)
      assert.equal("query_timeout", reply.code)
      assert.matches("waits on itself.*work%.lua:%d+", reply.message)
    end)
  end

  for _, case in ipairs {
    "lent_to_a_thread",
    "taken_by_a_thread",
    "lent_to_a_subrequest",
    "after_a_wait_for_either",
    "in_a_sibling_subrequest",
    "resumed_after_its_handler_returned",
  } do
    it("a caller waits for its request's healthy transaction: " .. case:gsub("_", " "), function()
      assert.same({ n = 1 }, server:json("/healthy?case=" .. case))
    end)
  end

  it("half of a killed thread's batch does not commit with the transaction around it", function()
    assert.same({ outcome = "rolled_back" }, server:json "/killed-inside")
    assert.equal(0, kit.database:number "select n from notes")
  end)

  it("a stream fails once a thread was killed in reading it", function()
    assert.same({ code = "cancelled" }, server:json "/killed-reader")
  end)

  it("a lease can be rolled back straight after its statement's thread was killed", function()
    assert.same({ state = "idle" }, server:json "/killed-statement")
  end)

  it(
    "requests that share a pgmoon object keep their own transactions through redirects and subrequests",
    function()
      local first =
        server:send "/shared?sql=begin;insert+into+notes+values+(1)&next=insert+into+notes+values+(2);rollback"
      kit.await_sessions(1, "state = 'idle in transaction' and query like 'insert%'")
      server:text "/shared-below"
      assert.equal(200, first:response().status)
      assert.equal("{0,7}", kit.database:value "select array_agg(n order by n) from notes")
    end
  )

  it("a transaction that has yielded can be finished by another thread", function()
    assert.same({ n = 1 }, server:json "/generator")
  end)

  it("no later work joins the transaction of a killed thread", function()
    local reply = server:json "/killed-on-a-lease"
    assert.equal("cancelled", reply.code)
    assert.matches("never returned", reply.message)
  end)

  it("a lease lasts through the phases, and is no leak if the log phase releases it", function()
    local leaks = server:json("/stats").leaks
    assert.same({ n = 1 }, server:json "/phases?release=1")
    assert.same({ n = 2 }, server:json "/phases?release=1")
    kit.await_stats { busy = 0 }
    assert.equal(leaks, server:json("/stats").leaks)
    assert.same({ n = 3 }, server:json "/phases")
    kit.await_stats { busy = 0, leaks = leaks + 1 }
  end)

  it("a coroutine that nginx did not make is refused", function()
    assert.matches("cannot wait in a coroutine", server:json("/foreign").message)
  end)
end)
