local checkout = require "spec.release.checkout"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local ROCK = "cistern-" .. require("cistern.core").version .. "-1"

local POLICY = [[
local policy = require "cistern.policy"
return policy.calendar { timezone = "UTC", default = function() return { max = 7 } end }
]]

local QUERY_UNDER_POLICY = [[
local cistern = require "cistern"
local pool = assert(cistern.pool { url = arg[1], policy = arg[2], policy_interval = 0.05 })
while pool:stats().max ~= 7 do cistern.sleep(0.01) end
io.write(assert(pool:query("select $1::int + 1 as n", 41))[1].n)
]]

-- LuaRocks does not count the system's Lua packages as rocks, and the tests use no rock server.
local CONFIG = [[
rocks_servers = {}
rocks_provided = { ["lua-cjson"] = "2.1.0-1", argparse = "0.7.1-1" }
]]

-- Its header is in a folder of its own, as Debian has it. Links keep the libraries that it needs in reach.
local COPY_LIBPQ = [[
mkdir lib include
ln -s "$(pkg-config --variable=includedir libpq)" include/postgresql
ln -s "$(pkg-config --variable=libdir libpq)"/libpq.so* lib/
]]

local function list_modules(directory)
  return process.check { "sh", "-c", "find cistern -type f | sort", directory = directory }
end

describe("the rock", function()
  local source, policy

  setup(function()
    source, policy = checkout.copy(), process.file("policy.lua", POLICY)
    checkout.run { "make", "rock", directory = source }
  end)

  local function check_tree(tree, runtime, version)
    local modules, elsewhere = tree .. "/share/lua/" .. version, process.directory()
    assert.equal(list_modules(paths.root .. "/lua"), list_modules(modules))
    local env = {
      LUA_PATH = modules .. "/?.lua;" .. modules .. "/?/init.lua;;",
      LUA_CPATH = tree .. "/lib/lua/" .. version .. "/?.so;;",
    }
    local script, url = process.file("query.lua", QUERY_UNDER_POLICY), postgres.shared().url
    assert.equal("42", checkout.run { runtime, script, url, policy, env = env, directory = elsewhere })
    checkout.run { tree .. "/bin/cistern", "check", policy, directory = elsewhere }
    assert.equal(120, checkout.simulate({ tree .. "/bin/cistern", directory = elsewhere }, policy))
  end

  for runtime, version in pairs { ["lua5.4"] = "5.4", luajit = "5.1" } do
    local function install(directory, ...)
      local tree = process.directory "tree"
      local command = { "luarocks", "--lua-version=" .. version, "--tree=" .. tree, ... }
      -- Unoptimized, since the whole library is compiled six times here.
      command[#command + 1] = "CFLAGS=-O0"
      command.directory, command.env = directory, { LUAROCKS_CONFIG = process.file("config.lua", CONFIG) }
      checkout.run(command)
      check_tree(tree, runtime, version)
      return tree
    end

    it("installs from the checkout for " .. runtime, function()
      install(source, "make")
    end)

    it("installs from the source rock for " .. runtime, function()
      install(process.directory(), "install", ("%s/build/%s.src.rock"):format(source, ROCK))
    end)

    it("installs from a rockspec with a git source, on the libpq in PQ_DIR, for " .. runtime, function()
      local prefix = process.directory "libpq"
      process.check { "sh", "-ec", COPY_LIBPQ, directory = prefix }
      local rockspec = ("%s/build/%s.rockspec"):format(source, ROCK)
      local tree = install(process.directory(), "install", rockspec, "PQ_DIR=" .. prefix)
      local loaded = process.check { "ldd", ("%s/lib/lua/%s/cistern/core.so"):format(tree, version) }
      assert.equal(prefix .. "/lib/libpq.so.5", loaded:match "libpq%.so%.5 => (%S+)")
    end)
  end
end)
