local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.nginx.monitor.kit"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local COMMAND = paths.root .. "/lua/bin/cistern"

-- A search path whose curl drops the sanitizer that `make spec-asan` preloads, under which curl hangs at its start.
local function path_with_plain_curl()
  local directory = process.directory "curl"
  files.write(directory .. "/curl", '#!/bin/sh\nunset LD_PRELOAD\nPATH=${PATH#*:}\nexec curl "$@"\n')
  process.check { "chmod", "+x", directory .. "/curl" }
  return directory .. ":" .. os.getenv "PATH"
end

describe("cistern top", function()
  local server, url, path

  local function top(options)
    table.insert(options, 1, COMMAND)
    table.insert(options, 2, "top")
    options.env = { CISTERN_TOKEN = options.token or false, no_proxy = "*", PATH = path }
    return process.run(process.lua(options))
  end

  setup(function()
    path = path_with_plain_curl()
    server =
      kit.start { workers = 2, pool = "min = 1, max = 5", locations = { ["/other/status"] = "reply {}" } }
    url = server.url .. "/cistern/"
    server:text "/query?client=%1B%5B2Jevil%C2%9B%E4%B8%AD&sql=select+42+--%1B%5D0%3Btitle%07"
    server:reach { queries = 1 }
  end)

  teardown(kit.stop)

  for _, runtime in ipairs { "lua5.4", "luajit" } do
    it("prints a page with no control character on " .. runtime, function()
      local result = top { url, runtime = runtime, token = kit.TOKEN }
      assert.same({ 0, "" }, { result.status, result.errors })
      assert.matches("Pool shop", result.output)
      assert.matches(" 2-10/128 ", result.output, 1, true)
      assert.matches("\\x1B[2Jevil\\xC2\\x9B中", result.output, 1, true)
      assert.matches("select 42 --\\x1B]0;title\\x07", result.output, 1, true)
      assert.matches("KIND\n[^\n]* \\x1B%[2Jevil", result.output)
      assert.is_nil(result.output:find "[\1-\9\11-\31]")
    end)
  end

  it("adds up servers, names one that is away, and hides what needs the token", function()
    local away = "127.0.0.1:" .. process.free_port()
    local result = top { url, (url:gsub("//", "//user:hunter2@")) .. "status", away }
    assert.equal(1, result.status)
    assert.matches(away .. ": no contact", result.output, 1, true)
    assert.matches("\nall .* 4%-20/256 ", result.output)
    assert.matches("needs the token", result.output)
    assert.not_matches("hunter2", result.output)
  end)

  it("says what is wrong with an address, a token or a pool", function()
    assert.matches("the token is wrong", top({ url, token = "guess" }).output)
    assert.matches("give the address of the console", top({ server.url .. "/other" }).output)
    assert.equal(1, top({ url, "--pool", "other" }).status)
    assert.equal(2, top({ "ftp://127.0.0.1/" }).status)
    assert.equal(2, top({ url, "--interval", "0" }).status)
  end)

  it("redraws in a terminal, keeps to its pool through reloads, and leaves it as it was", function()
    local socket = process.directory "tmux" .. "/socket"
    local function tmux(...)
      return process.check { "tmux", "-u", "-f", "/dev/null", "-S", socket, ... }
    end
    local function await(pattern)
      eventually(function()
        assert.matches(pattern, tmux("capture-pane", "-p"))
      end)
    end
    local script = 'before=$(stty -g); no_proxy=* PATH=$2 LD_PRELOAD=$3 "$4" "$0" top --interval 0.2 "$1"; '
      .. '[ $? = 0 ] && [ "$before" = "$(stty -g)" ] && echo restored; sleep 60'
    tmux(
      "new-session",
      "-d",
      "-x",
      "80",
      "-y",
      "24",
      "timeout",
      "--foreground",
      "90",
      "sh",
      "-c",
      script,
      COMMAND,
      url,
      path,
      os.getenv "LD_PRELOAD" or "",
      paths.runtime
    )
    finally(function()
      tmux "kill-server"
    end)
    await "^cistern top.*2%-10/128"
    server:act("override", "max=7&duration=1m")
    await "An override outranks.*2%-14/128"
    local finish = server:hold "forgetful"
    server:reload_with_pools { "admin", "shop" }
    await "next of 2 pools.*Pool shop.*Workers from before a reload still hold 1 connection"
    tmux("resize-window", "-x", "120", "-y", "60")
    await "%d+ %(old%) [^\n]*forgetful"
    assert.equal("ok", finish())
    tmux("send-keys", "p")
    await "Pool admin"
    server:reload_with_pools { "shop" }
    await "Pool admin%s+No server that answers has this pool"
    tmux("send-keys", "q")
    await "^restored"
  end)
end)

describe("the screen of cistern top", function()
  local screen = require "cistern.top.screen"

  after_each(kit.stop)

  it("has the policy, decisions and actions as they were, rows that add up, and whole sentences", function()
    local server = kit.start {
      pool = "max = 6, limit = 9, pipeline = 1, policy = 'p.lua', policy_interval = 0.05, leak_after = 0.1",
      files = {
        ["p.lua"] = "return function(s) return { max = s.overridden and 7 or 50, reason = 'why' } end",
      },
    }
    local function await_decisions(count)
      eventually(function()
        assert.equal(count, #server:pool().decisions)
      end)
    end
    await_decisions(1)
    server:act("override", "max=6&duration=1m&reason=rush")
    await_decisions(3) -- the override, and the policy's answer to it
    server:act("kill", "client=nobody")
    local holds = {}
    for index, client in ipairs { "", "a", "b", "c" } do
      holds[index] = server:hold(client)
    end
    for _ = 1, 3 do
      server:text "/query?sql=select+from+missing"
    end
    local pool, status
    eventually(function() -- the policy borrows a fifth connection now and then
      pool, status = server:pool()
      assert.same({ 4, 4 }, { pool.leaked, pool.busy })
    end)
    for _, finish in ipairs(holds) do
      assert.equal("ok", finish())
    end
    local function draw(width, height)
      local lines = {}
      screen.add_pool(
        lines,
        { { label = "app", status = status, history = { shop = {} } } },
        "shop",
        width,
        height
      )
      for index, line in ipairs(lines) do
        lines[index] = screen.render(line, width, false)
      end
      return table.concat(lines, "\n")
    end
    local page = draw(120, 80)
    assert.matches("Policy p.lua, hash " .. pool.policy.hash .. ", loaded ", page, 1, true)
    assert.matches("%-7 +%(not applied: overridden%) why", page)
    assert.matches("%-9 +%(asked for 50%) why", page)
    assert.matches("%-6 +override: rush", page)
    assert.matches("kill client 'nobody' +no effect: 0 killed; 1 of 1", page)
    assert.matches("\n%(unnamed%) +1 ", page)
    assert.matches("%[client%] Leaked leases hold 4.*\nLEAKED[^\n]*\n[^\n]* reported ", page)
    local small = draw(50, 29)
    assert.matches("statements failed.*42P01, a missing table%.", (small:gsub("\n", " ")))
    assert.matches("CLIENT[^\n]*\n[^\n]* 1 [^\n]*\n%(the rest%) +3 ", small)

    -- Each client's only hold is still running, so it has no mean yet. Then one is given two that have ended.
    assert.matches("\nb +1 +0 +1 +0 *\n", page)
    for _, client in ipairs(status.pools[1].clients) do
      if client.name == "b" then
        client.acquired, client.hold_seconds = 3, 0.6
      end
    end
    assert.matches("\nb +1 +0 +3 +0 +300 ?ms", draw(120, 80))
  end)
end)
