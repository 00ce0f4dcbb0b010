-- OpenResty's resty command: one process, whose script runs in a timer under a temporary prefix.

local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.nginx.kit"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local OPEN = [[
local cistern = require "cistern"
local function open(options)
  options.url = os.getenv "DATABASE_URL"
  return assert(cistern.pool(options))
end
]]

local EAGER = [[
local pool = require("cistern").get()
assert(pool:transaction(function(conn) return conn:query "insert into notes values (1)" end))
return assert(pool:query "select count(*)::int as n from notes")[1].n]]

describe("under resty, a script", function()
  local it = kit.needing(it, pending, "openresty")
  local folder

  before_each(function()
    folder = process.directory()
  end)

  after_each(function()
    kit.open_gate()
    kit.await_sessions(0)
    kit.database:sql "truncate notes"
  end)

  local function command(source)
    files.write(folder .. "/script.lua", OPEN .. source)
    -- stylua: ignore
    return {
      nginx.command "resty", "--ns", "127.0.0.1", "-I", paths.root .. "/lua", "-I", paths.build .. "/luajit", "-I", ".", "script.lua",
      directory = folder,
      env = { DATABASE_URL = kit.database.url, LUA_PATH = false, LUA_CPATH = false, NGINX = false, LD_PRELOAD = os.getenv "LD_PRELOAD" },
    }
  end

  local function check(source, output)
    assert.same({ status = 0, output = output, errors = "" }, process.run(command(source)))
  end

  it("runs queries side by side in light threads", function()
    kit.close_gate()
    local script = process.spawn(command [[
      local pool = open { max = 2 }
      local first, second = ngx.thread.spawn(pool.query, pool, "table gate"), ngx.thread.spawn(pool.query, pool, "table gate")
      print(#select(2, ngx.thread.wait(first)), #select(2, ngx.thread.wait(second)))]])
    kit.await_at_gate(2)
    kit.open_gate()
    assert.same({ 0, "00\n", "" }, { script:wait(), script:output(), script:errors() })
  end)

  it("finds its policy and its recording's folder from the working folder", function()
    files.write(folder .. "/policy.lua", "return function() return { max = 7 } end")
    check(
      [[local pool = open { policy = "policy.lua", record = "nights" }
      while pool:stats().max ~= 7 do cistern.sleep(0.01) end
      assert(pool:query "select 1")]],
      ""
    )
    assert.matches("%.cistern\n", process.check { "ls", folder .. "/nights" })
  end)

  it("can query at the top of a module that it requires", function()
    files.write(folder .. "/eager.lua", EAGER)
    check([[local pool = open { max = 1 } print(require "eager", #assert(pool:query "table notes"))]], "11\n")
  end)

  for place, query in pairs {
    script = "print(#assert(pool:query 'select pg_sleep(0.2)'))",
    module = "print(require 'eager')",
  } do
    it("fetches credentials and goes on, for a first query in a " .. place, function()
      files.write(folder .. "/eager.lua", EAGER)
      check(
        "local pool = open { credentials = function() cistern.sleep(0.01) print 'fetched' return { password = 'word' } end } "
          .. query,
        "fetched\n1\n"
      )
    end)
  end

  it("ends with its last line, though it has hooks, a policy, a listener, threads and a lease", function()
    files.write(folder .. "/policy.lua", "return function() return { min = 2 } end")
    check(
      [[local pool = open { policy = "policy.lua" }
      assert(pool:on("notice", function(event) print(event.message) end))
      assert(cistern.workers { min = 2 })
      assert(pool:listen "news")
      assert(assert(pool:acquire()):script "begin; insert into notes values (1)")
      assert(pool:query "do 'begin raise notice ''last''; end'")]],
      "last\n"
    )
    assert.equal(0, kit.database:number "select count(*) from notes")
  end)

  for ending, status in pairs { ["os.exit(7)"] = 7, ["ngx.exit(3)"] = 3, ["error 'on purpose'"] = 1 } do
    it(("exits with status %d after %s, and commits nothing"):format(status, ending), function()
      local source =
        "open({}):transaction(function(conn) assert(conn:query 'insert into notes values (1)') %s end)"
      assert.equal(status, process.run(command(source:format(ending))).status)
      kit.await_sessions(0)
      assert.equal(0, kit.database:number "select count(*) from notes")
    end)
  end

  it("gives back its part of a budget at its end", function()
    check([[assert(open({ budget = { name = "scripts", total = 2 } }):query "select 1")]], "")
    -- A member that has left lapses at once, and one that fell silent only after some seconds.
    assert.equal(
      0,
      kit.database:number "select count(*) from cistern.members_v1 where expires > renewed + '1 s'"
    )
  end)
end)

-- What resty sets up, which any nginx can run.
describe("in a console, a module that a timer requires", function()
  after_each(kit.stop)

  it("can query, and a relative path is not under the prefix", function()
    local server = kit.start {
      main = "master_process off;",
      files = { ["eager.lua"] = EAGER },
      init = "ngx.config.is_console = true",
      init_worker = [[ngx.timer.at(0, function()
        assert(cistern.pool { url = url, max = 1, policy = "examples/embed/policy.lua" })
        ngx.log(ngx.NOTICE, "counted ", require "eager")
      end)]],
    }
    eventually(function()
      assert.matches("counted 1", server:log())
    end)
  end)
end)
