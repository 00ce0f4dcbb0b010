local browser = require "spec.support.browser"
local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"
local socket = require "socket"
local urls = require "socket.url"

local MARKUP = "<img src=x onerror=alert(1)><b>x</b>"
local POLICY = [[
  return require("cistern.policy").calendar {
    timezone = "UTC",
    default = function(s)
      if s.waiting > 0 and s.max < 6 then return { max = s.max + 1, reason = "<i>queue</i>" } end
    end,
    { name = "far off", from = "2099-01-01 10:00", to = "2099-01-01 12:00", min = 8, max = 16 },
  }
]]

describe("the console", function()
  local page, server

  setup(function()
    page = browser.start()
  end)

  teardown(function()
    page:stop()
  end)

  before_each(function()
    server = kit.start {
      workers = 2,
      -- A browser opens spare connections, and nginx would wait a minute for their first request.
      main = "worker_shutdown_timeout 500ms;",
      pool = "min = 1, max = 1, limit = 20, acquire_timeout = 60, policy = 'p.lua', policy_interval = 0.05",
      files = { ["p.lua"] = POLICY },
    }
    page:resize(1280, 900)
    page:open(server.url .. "/cistern/")
    page:await("#contact", "^Live")
  end)

  after_each(function()
    page:open "about:blank"
    assert.same({}, page:problems())
    kit.stop()
  end)

  it("shows the pool grow under load, keeps names as text, and steers only with the token", function()
    page:await("#figures", "max 2, limit 40")
    page:await("#window", "Next window: far off")
    kit.close_gate()
    local pending = {}
    for index = 1, 60 do
      pending[index] = server:send("/query?sql=select+from+gate&client=" .. urls.escape(MARKUP))
    end
    page:await("#figures", "12 / 12")
    page:await("#plots", "open 12")
    page:await("#decisions", "<i>queue</i>")
    assert.is_true(page:run "return document.querySelectorAll('svg .mark').length" >= 2)
    assert.equal(MARKUP, page:text "#clients tbody td")
    assert.equal(0, page:run "return document.querySelectorAll('img, td b, td i').length")
    assert.matches("needs the token", page:text "#connections")
    page:await("#diagnosis", "^Database Callers are waiting")

    page:type("#override [name=max]", "9" .. browser.ENTER)
    page:await("#outcome", "^Refused: enter the token")
    page:type("#token", "wrong" .. browser.ENTER)
    page:await("#outcome", "^Refused: the token is wrong")
    assert.same({}, server:pool().actions)

    page:type("#token", kit.TOKEN .. browser.ENTER)
    page:await("#connections", "select from gate")
    page:click "#override button"
    page:await("#figures", "18 / 18")
    page:await("#actions", "override max 9 for 600 s%s+2 of 2 workers, this server only")

    page:resize(375, 700)
    eventually(function()
      return page:run "return innerWidth == 375 && document.documentElement.scrollWidth <= 375"
    end)
    page:type("#clients button", browser.ENTER)
    page:post "/alert/accept"
    page:await("#actions", "18 killed")
    kit.open_gate()
    for _, request in ipairs(pending) do
      request:response()
    end
  end)

  it("shows one worker, reads a plot by keyboard, and says when it has lost contact", function()
    local spare = assert(socket.connect("127.0.0.1", server.port))
    finally(function()
      spare:close()
    end)
    page:click "#worker option:last-child"
    page:await("#figures", "max 1, limit 20")
    page:type("#plots svg", browser.LEFT)
    page:await("#plots figure p", "^At %d")
    server:stop "QUIT"
    page:await("#lost", "^Lost contact with the server.*The figures are from")
  end)
end)
