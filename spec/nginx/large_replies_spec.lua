-- A worker serves other requests while it reads a large reply. The collector is stopped, so it cannot hide a leak.
local kit = require "spec.nginx.kit"

local INIT_WORKER = [[
  assert(cistern.pool { name = "shop", url = url, min = 1, max = 1 })
  collectgarbage "stop"]]

-- `progress` counts the rows that have been decoded. A rare type keeps a closing pool open until its reply is freed.
local READER = [[
  local pool, progress = cistern.get "shop", 0
  local function read()
    local view = pool:with { types = { bpchar = function() progress = progress + 1 end } }
    return assert(view:query "select 'x'::char(1) from generate_series(1, 200000)")
  end
  local function ping()
    local peer = ngx.socket.tcp()
    assert(peer:connect("127.0.0.1", tonumber(ngx.var.server_port)))
    assert(peer:send "GET /ping HTTP/1.0\r\n\r\n")
    assert(peer:receive "*a":find "pong$")
  end
  local thread = ngx.thread.spawn(read)
  while progress == 0 do ping() end
]]

describe("in nginx, a large reply", function()
  local server

  before_each(function()
    server = kit.start {
      init_worker = INIT_WORKER,
      locations = {
        ["/ping"] = "ngx.print 'pong'",
        ["/read"] = READER .. [[
          local pings = 0
          while progress < 200000 do ping() pings = pings + 1 end
          reply { pings = pings, rows = #select(2, assert(ngx.thread.wait(thread))) }]],
        ["/exit"] = READER .. "reply(progress) ngx.exit(200)",
        ["/kill"] = READER .. [[
          assert(ngx.thread.kill(thread))
          local killed_at = progress
          assert(pool:close { timeout = 20 })
          reply { killed_at, progress }]],
        ["/close"] = "reply { cistern.get('shop'):close { timeout = 20 } }",
      },
    }
  end)
  after_each(kit.stop)

  it("lets other requests be accepted and answered", function()
    local found = server:json "/read"
    assert.equal(200000, found.rows)
    assert(found.pings > 2, found.pings .. " requests")
  end)

  it("is freed when its request ends between two slices", function()
    assert.is_true(server:json "/exit" < 200000)
    assert.same({ true }, server:json "/close")
  end)

  it("is freed when its thread is killed between two slices", function()
    local progress = server:json "/kill"
    assert.is_true(progress[1] < 200000)
    assert.equal(progress[1], progress[2])
  end)
end)
