-- nginx can drop a coroutine without resuming it. The collector is stopped here, so it cannot hide a leak.

local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.kit"

local INIT_WORKER = [[
  assert(cistern.pool { name = "shop", url = url, min = 1, max = 1, acquire_timeout = 60 })
  collectgarbage "stop"]]

local function in_thread(ending)
  return [[
    local holders = require "spec.nginx.holders"
    local thread = ngx.thread.spawn(holders[ngx.var.arg_holder], holders.linger)
    while not ngx.shared.flags:get "go" do ngx.sleep(0.002) end
    ngx.shared.flags:delete "go"
  ]] .. ending
end

local LOCATIONS = {
  ["/hold"] = "local holders = require 'spec.nginx.holders' holders[ngx.var.arg_holder](holders.linger)",
  ["/return"] = "require('spec.nginx.holders').lease(function() end)",
  ["/exit"] = "require('spec.nginx.holders')[ngx.var.arg_holder](function() ngx.exit(403) end)",
  ["/error"] = "require('spec.nginx.holders')[ngx.var.arg_holder](function() error 'on purpose' end)",
  ["/redirect"] = "require('spec.nginx.holders')[ngx.var.arg_holder](function() ngx.exec '/stats' end)",
  ["/subrequest"] = "ngx.location.capture '/return'",
  ["/timer"] = [[
    local done = require("ngx.semaphore").new()
    ngx.timer.at(0, function() require("spec.nginx.holders").lease(function() done:post() end) end)
    assert(done:wait(30))]],
  ["/kill"] = in_thread "assert(ngx.thread.kill(thread))",
  ["/sibling-exec"] = in_thread "ngx.exec '/stats'",
  ["/kill-and-stay"] = in_thread "assert(ngx.thread.kill(thread)) ngx.sleep(60)",
  ["/sibling-exit"] = in_thread "ngx.exit(200)",
  ["/go"] = "ngx.shared.flags:set('go', true)",
  ["/count"] = "reply(assert(cistern.get('shop'):query 'select count(*)::int as n from notes')[1].n)",
}

local HOLDING = kit.HOLDING

describe("nginx rolls back and frees the connection", function()
  local server

  before_each(function()
    server = kit.start {
      http = "lua_check_client_abort on; lua_shared_dict flags 64k;",
      init_worker = INIT_WORKER,
      locations = LOCATIONS,
      expected = "on purpose",
    }
    kit.close_gate()
  end)
  after_each(kit.stop)

  -- The gate is still closed, so a statement can only have ended by being cancelled.
  local function check_recovered()
    kit.await_stats { busy = 0, waiting = 0, idle = 1 }
    kit.await_sessions(0, "state <> 'idle'")
    kit.open_gate()
    assert.equal(0, server:json "/count")
  end

  for holder, condition in pairs(HOLDING) do
    it("when the client hangs up on a " .. holder, function()
      local client = server:send("/hold?holder=" .. holder)
      kit.await_sessions(1, condition)
      client:abort()
      check_recovered()
    end)

    for path, cause in pairs {
      ["/kill"] = "ngx.thread.kill",
      ["/sibling-exit"] = "another thread's ngx.exit",
      ["/sibling-exec"] = "another thread's ngx.exec",
    } do
      it(("when %s ends a thread with a %s"):format(cause, holder), function()
        local client = server:send(path .. "?holder=" .. holder)
        kit.await_sessions(1, condition)
        server:text "/go"
        assert.equal(200, client:response().status)
        check_recovered()
      end)
    end

    if holder ~= "lease" then
      it("while the request goes on, when it kills a thread with a " .. holder, function()
        local client = server:send("/kill-and-stay?holder=" .. holder)
        kit.await_sessions(1, condition)
        server:text "/go"
        check_recovered()
        client:abort()
      end)
    end

    it("when the client hangs up while queued for a " .. holder, function()
      local first = server:send "/hold?holder=lease"
      kit.await_sessions(1, HOLDING.lease)
      local second = server:send("/hold?holder=" .. holder)
      kit.await_stats { waiting = 1 }
      second:abort()
      kit.await_stats { waiting = 0, busy = 1 }
      first:abort()
      check_recovered()
    end)
  end

  for path, status in pairs { ["/exit"] = 403, ["/error"] = 500, ["/redirect"] = 200 } do
    for _, holder in ipairs { "transaction", "lease" } do
      it(("after an %s inside a %s"):format(path:sub(2), holder), function()
        assert.equal(status, server:get(path .. "?holder=" .. holder).status)
        check_recovered()
      end)
    end
  end

  for _, path in ipairs { "/return", "/subrequest", "/timer" } do
    it("that is still held at the end of a " .. path:sub(2), function()
      server:text(path)
      check_recovered()
    end)
  end

  it("through a storm of clients that hang up", function()
    kit.open_gate()
    for round = 1, 20 do
      local clients = {}
      for n = 1, 20 do
        clients[n] =
          server:send("/hold?holder=" .. ({ "transaction", "lease", "nested_sleep" })[(n + round) % 3 + 1])
      end
      eventually(function()
        return server:json("/stats").waiting > 0
      end)
      for _, client in ipairs(clients) do
        client:abort()
      end
    end
    check_recovered()
  end)
end)
