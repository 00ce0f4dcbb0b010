local browser = require "spec.support.browser"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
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
    page:open "data:text/html,<script>missing()</script>"
    assert.matches("missing is not defined", page:problems()[1])
  end)

  teardown(function()
    page:stop()
  end)

  before_each(function()
    server = kit.start {
      workers = 2,
      -- A browser opens spare connections, and nginx would wait a minute for their first request.
      http = "lua_shared_dict cistern 4m; client_header_timeout 1s;",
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
    assert.matches("^M%d", page:run "return document.querySelector('#plots path.n1').getAttribute('d')")
    assert.equal(MARKUP, page:text "#clients tbody td")
    assert.equal(0, page:run "return document.querySelectorAll('img, td b, td i').length")
    assert.matches("needs the token", page:text "#connections")
    page:await("#diagnosis", "^Database Callers are waiting: backend %d+ .*holds a lock on a table")
    page:await("#blockers", "12%s+AccessExclusiveLock on a table")
    assert.equal(MARKUP, page:text "#kinds tbody td")

    page:type("#override [name=max]", "9" .. browser.ENTER)
    page:await("#outcome", "^Refused: enter the token")
    page:type("#token", "wrong" .. browser.ENTER)
    page:await("#outcome", "^Refused: the token is wrong")
    assert.same({}, server:pool().actions)

    page:type("#token", kit.TOKEN .. browser.ENTER)
    page:await("#connections", "select from gate")
    page:await("#blockers", "on gate")
    page:type("#param [name=name]", "note")
    page:type("#param [name=value]", MARKUP .. browser.ENTER)
    assert.equal(MARKUP, page:await("#params", 'note%s+"(.*)"%s+this server'))
    page:type("#params button", browser.ENTER)
    page:post "/alert/accept"
    page:await("#params tr.gone", "^note")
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
    pending[#pending + 1] = server:send "/query?sql=select+from+gate&client=%E2%80%AEbew"
    page:await("#clients", "\\u{202e}bew")
    kit.open_gate()
    for _, request in ipairs(pending) do
      request:response()
    end
  end)

  local function unlock()
    page:type("#token", kit.TOKEN .. browser.ENTER)
    page:await("#access", "^Accepted")
  end

  local function reopen()
    page:post "/refresh"
    page:await("#contact", "^Live")
  end

  -- Presses the Kill button of the row that has this text, once there is one, and returns the question.
  local function press_kill(list, words)
    local script = [[
      const row = [...document.querySelectorAll(`#${arguments[0]} tbody tr`)].find((row) => row.innerText.match(arguments[1]));
      row?.querySelector("button").focus();
      return row !== undefined;
    ]]
    eventually(function()
      return page:run(script, list, words)
    end, { what = words .. " in " .. list })
    page:type(":focus", browser.ENTER)
    return page:dialog()
  end

  local function use_one_worker()
    server:reload { workers = 1 }
    eventually(function()
      assert.equal(1, #select(2, server:pool()).workers)
    end)
  end

  it("opens without its slash, keeps a good token, and tells what became of a policy and a kill", function()
    page:open(server.url .. "/cistern")
    page:await("#contact", "^Live")
    unlock()
    page:type("#token", "mistyped" .. browser.ENTER)
    page:await("#outcome", "^Refused: the token is wrong. The earlier one is still in use")
    reopen()
    page:await("#access", "^Accepted")

    local hash = page:await("#policy", "^p.lua, hash (%x+), loaded ")
    page:type("#override [name=max]", "3" .. browser.ENTER)
    page:await("#outcome.ok", "^Done: override")
    files.write(server.prefix .. "/p.lua", "return function(")
    page:await("#diagnosis", "^Policy .*the old script still runs.*p.lua:1")
    page:await("#policy", hash .. ".*still running")
    local reason = ("a long reason "):rep(12) .. "to its end"
    files.write(
      server.prefix .. "/p.lua",
      ("return function() return { max = 5, reason = %q } end"):format(reason)
    )
    page:await("#decisions", "not applied %(overridden%):%s+min 1, max 3 → 5")
    assert.not_equal(hash, page:await("#policy", "^p.lua, hash (%x+), loaded [^,]+, [^,]+$"))

    page:run "act('kill', 'shop', { client: 'nobody' })"
    page:await("#outcome.warning", "^Nothing was killed in pool shop: 0 killed")
    page:await("#actions tr.warning", "No effect")

    local finish = server:hold ""
    page:await("#clients tbody", "^%(unnamed%)%s+1%s")
    assert.equal("", page:text "#clients tbody td:nth-child(6)", "a mean hold, though none has ended")
    page:resize(375, 700)
    page:await("#decisions", "to its end")
    local cut_off = [[
      return [...document.querySelectorAll("td:not(:empty), .hint, dd")].filter((node) => node.closest("[hidden]") === null
        && (!node.checkVisibility() || node.getBoundingClientRect().right > 375 || node.scrollWidth > node.clientWidth + 1))
        .map((node) => node.textContent).join("|");
    ]]
    assert.equal("", page:run(cut_off))
    assert.equal("ok", finish())
    page:click "#lock"
    page:await("#access", "^Actions need it")
  end)

  it("kills only the lease that was shown, though its connection changes hands meanwhile", function()
    use_one_worker()
    unlock()
    local finish = server:hold "reports"
    assert.matches(
      "^In pool shop, kill connection 1 of worker %d+, held by reports",
      press_kill("connections", "reports")
    )
    assert.equal("ok", finish())
    finish = server:hold "checkout"
    page:post "/alert/accept"
    page:await("#outcome", "^Nothing was killed in pool shop: what was shown had already ended")

    -- The row has the focus still, so it has faded and not changed.
    page:await("#clients", "checkout")
    assert.matches("reports", page:text "#connections tr.gone")
    page:await("#connections", "checkout")
    assert.matches("the 1 listed connection of checkout", press_kill("clients", "checkout"))
    local finish_later = server:hold "checkout"
    page:post "/alert/accept"
    page:await("#outcome", "^Done: kill client 'checkout'.*in pool shop. 1 killed")
    assert.same({ "cancelled", "ok" }, { finish(), finish_later() })
  end)

  it("shows a connection's next holder after a kill was called off, and drops the last", function()
    use_one_worker()
    unlock()
    local finish = server:hold "reports"
    page:await("#connections", "reports")
    page:click "#connections button"
    assert.matches("held by reports", page:dialog())
    page:post "/alert/dismiss"
    local away = { type = "pointer", id = "mouse", actions = { { type = "pointerMove", x = 5, y = 5 } } }
    page:post("/actions", { actions = { away } })
    assert.equal("ok", finish())
    finish = server:hold "checkout"
    page:await("#connections", "checkout")
    assert.not_matches("reports", page:text "#connections")
    assert.equal("ok", finish())
  end)

  it("shows what an old worker holds, and kills it", function()
    unlock()
    local finish = server:hold "forgetful"
    server:reload()
    page:await("#diagnosis", "^Client Workers from before a reload still hold 1 connection")
    press_kill("connections", "\\(old\\)[^]*forgetful")
    page:post "/alert/accept"
    page:await("#outcome", "^Done.*1 killed")
    assert.equal("cancelled", finish())
  end)

  it("keeps to the chosen pool through a reload of the page and of the server, and names it", function()
    local function paused()
      local found = {}
      for _, pool in ipairs(select(2, server:pool()).pools) do
        found[#found + 1] = pool.paused and pool.name or nil
      end
      return found
    end
    server:reload_with_pools { "shop", "stock" }
    unlock()
    page:await("#pool", "stock")
    page:click "#pool option[value=stock]"
    reopen()
    server:reload_with_pools { "admin", "shop", "stock" }
    page:await("#pool", "admin")
    page:await("#scope", "^on pool stock")
    page:type("#override [name=max]", "9" .. browser.ENTER)
    page:await("#outcome", "^Done: override max 9 for 600 s, in pool stock")
    local pools = select(2, server:pool()).pools
    assert.same(
      { 0, 0, true },
      { pools[1].override_left, pools[2].override_left, pools[3].override_left > 0 }
    )

    page:click "[data-action=pause]"
    assert.matches("^Pause the pool stock%?", page:dialog())
    server:reload_with_pools { "shop" }
    eventually(function()
      assert.equal(1, #select(2, server:pool()).pools)
    end)
    page:post "/alert/accept"
    page:await("#outcome", "^Refused: no pool is named 'stock'")
    reopen()
    page:await("#diagnosis", "The pool stock is not open")
    assert.equal(
      0,
      page:run "return document.querySelectorAll('#override :enabled, [data-action]:enabled, td button').length"
    )
    assert.same({}, paused())
    page:click "#pool option[value=shop]"
    page:click "[data-action=resume]"
    page:await("#outcome", "^Done: resume, in pool shop")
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
