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
