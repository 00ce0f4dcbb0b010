local checkout = require "spec.release.checkout"
local files = require "spec.support.files"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local version = require("cistern").version

local QUERY = [[
#include <cistern.h>
#include <stdio.h>
#ifdef WITH_POLICY
#include <cistern-lua.h>
#endif

int main(int argc, char **argv) {
    cistern_options *options = cistern_options_new();
    if (argc < 2 || !cistern_options_set(options, "url", argv[1], NULL))
        return 1;
    cistern_pool *pool = cistern_pool_new(options, NULL);
#ifdef WITH_POLICY
    if (!cistern_pool_set_policy(pool, &CISTERN_INIT(cistern_policy_settings, .path = argv[2]), NULL))
        return 2;
    cistern_stats stats = CISTERN_INIT(cistern_stats, .max = 0);
    while (stats.max != 7)
        cistern_pool_stats(pool, &stats);
#endif
    cistern_result *result = cistern_query(pool, NULL, "select 6 * 7", NULL, 0, NULL);
    fputs(cistern_result_value(result, 0, 0, NULL), stdout);
    return !cistern_pool_close(pool, 10, NULL);
}
]]

-- OpenResty's layout, made of the system's LuaJIT and lua-cjson.
local MAKE_OPENRESTY = [[
mkdir -p bin lualib luajit/bin luajit/include site/lualib
ln -s "$(command -v luajit)" luajit/bin/luajit
ln -s "$(pkg-config --variable=includedir luajit)" luajit/include/luajit-2.1
cp "$(luajit -e 'io.write(package.searchpath("cjson", package.cpath))')" lualib/
]]

describe("make install", function()
  local prefix, policy, openresty, commands, unlinked

  setup(function()
    local stage = process.directory "stage"
    prefix, policy =
      process.directory() .. "/prefix", process.file("policy.lua", "return function() return { max = 7 } end")
    local source = checkout.copy()
    openresty, commands = process.directory "openresty", process.directory "bin"
    checkout.run { "sh", "-ec", MAKE_OPENRESTY, directory = openresty }
    for _, directory in ipairs { "5.1", "5.4" } do
      local earlier = ("%s%s/share/lua/%s/cistern"):format(stage, prefix, directory)
      process.check { "mkdir", "-p", earlier }
      files.write(earlier .. "/pool.lua", 'error "a file of an earlier version was loaded"')
    end
    -- Staged and then moved, as a distribution's package is, with the checkout gone.
    checkout.run {
      "make",
      "install",
      "install-lua",
      "CFLAGS=-O0",
      "PREFIX=" .. prefix,
      "DESTDIR=" .. stage,
      directory = source,
    }
    checkout.run {
      "make",
      "install-openresty",
      "CFLAGS=-O0",
      "OPENRESTY=" .. openresty,
      "BINDIR=" .. commands,
      directory = source,
    }
    unlinked = checkout.run {
      "sh",
      "-c",
      'make "$@" 2>&1',
      "sh",
      "install-openresty",
      "CFLAGS=-O0",
      "OPENRESTY=" .. openresty,
      "BINDIR=" .. policy .. "/bin",
      directory = source,
    }
    assert(os.rename(stage .. prefix, prefix))
    process.check { "rm", "-rf", source }
  end)

  local function shell(script, ...)
    local libraries = prefix .. "/lib:" .. (os.getenv "LD_LIBRARY_PATH" or "/usr/lib")
    local env = { PKG_CONFIG_PATH = prefix .. "/lib/pkgconfig", LD_LIBRARY_PATH = libraries }
    return checkout.run { directory = process.directory(), env = env, "sh", "-c", script, "sh", ... }
  end

  for package, flags in pairs { cistern = "", ["cistern-lua"] = "-DWITH_POLICY" } do
    it("lets a C program build against " .. package .. " with pkg-config alone", function()
      local script = 'cc -std=c11 -Wall -Werror $1 "$2" $(pkg-config --cflags --libs $3) && ./a.out "$4" "$5"'
      assert.equal(
        "42",
        shell(script, flags, process.file("query.c", QUERY), package, postgres.shared().url, policy)
      )
      assert.equal(version .. "\n", shell("pkg-config --modversion $1", package))
    end)

    it("gives lib" .. package .. " a soname, and exports only the public API", function()
      local library = ("%s/lib/lib%s.so"):format(prefix, package)
      assert.matches("[lib" .. package .. ".so.0]", shell('readelf -d "$1"', library), 1, true)
      local symbols = shell('nm -D --defined-only --format=posix "$1"', library)
      assert.matches("^cistern_", symbols)
      assert.equal("", (symbols:gsub("cistern_[^\n]*\n", "")))
    end)
  end

  it("installs the Lua modules and the command too, with install-lua", function()
    for runtime, directory in pairs { ["lua5.4"] = "5.4", luajit = "5.1" } do
      local modules = prefix .. "/share/lua/" .. directory
      local env = {
        LUA_PATH = modules .. "/?.lua;" .. modules .. "/?/init.lua;;",
        LUA_CPATH = prefix .. "/lib/lua/" .. directory .. "/?.so;;",
      }
      assert.matches(
        version,
        checkout.run { runtime, prefix .. "/bin/cistern", "--version", env = env, directory = prefix },
        1,
        true
      )
      checkout.run { runtime, "-e", 'require "cistern"', env = env, directory = prefix }
      local command = { runtime, prefix .. "/bin/cistern", env = env, directory = prefix }
      assert.equal(120, checkout.simulate(command, policy))
    end
  end)

  describe("with install-openresty", function()
    -- No folder of the system's is searched.
    local ALONE = { LUA_PATH = "/nowhere/?.lua", LUA_CPATH = "/nowhere/?.so" }

    it("puts the modules on OpenResty's default paths, and nothing else", function()
      local env = {
        LUA_PATH = ("@/site/lualib/?.lua;@/site/lualib/?/init.lua"):gsub("@", { ["@"] = openresty }),
        LUA_CPATH = ("@/site/lualib/?.so;@/lualib/?.so"):gsub("@", { ["@"] = openresty }),
        URL = postgres.shared().url,
      }
      local query = 'io.write(require("cistern").pool { url = os.getenv "URL" }:query("select 42 as n")[1].n)'
      assert.equal("42", checkout.run { "luajit", "-e", query, env = env, directory = prefix })
      assert.equal("cistern\n", process.check { "ls", openresty .. "/site/lualib" })
      assert.equal("cjson.so\n", process.check { "ls", openresty .. "/lualib" })
    end)

    it("gives a command that needs nothing outside OpenResty", function()
      local command = commands .. "/cistern"
      checkout.run { command, "check", policy, env = ALONE, directory = prefix }
      assert.equal(120, checkout.simulate({ command, env = ALONE, directory = prefix }, policy))
      local server = nginx.start {
        init = ('assert(require("cistern").pool { name = "shop", url = %q })'):format(postgres.shared().url),
        locations = { ["/status"] = 'require("cistern.monitor").serve()' },
      }
      assert.matches("shop", checkout.run { command, "top", "--once", server.url .. "/status", env = ALONE })
      server:stop()
    end)

    it("succeeds where it cannot link the command, and says where that is", function()
      assert.matches("put " .. openresty .. "/bin on PATH", unlinked, 1, true)
    end)

    it("is undone by uninstall-openresty", function()
      local stage = process.directory "stage"
      process.check { "cp", "-a", "--parents", openresty, commands, stage, directory = "/" }
      local settings = { "DESTDIR=" .. stage, "OPENRESTY=" .. openresty, "BINDIR=" .. commands }
      checkout.run {
        "make",
        "uninstall-openresty",
        settings[1],
        settings[2],
        settings[3],
        directory = paths.root,
      }
      local list = "find . ! -type d -printf '%f\\n' | sort"
      assert.equal("cjson.so\nluajit\nluajit-2.1\n", checkout.run { "sh", "-c", list, directory = stage })
    end)

    it("says so when there is no OpenResty", function()
      local result =
        process.run { "make", "-n", "install-openresty", "OPENRESTY=" .. commands, directory = paths.root }
      assert.equal(2, result.status)
      assert.matches("there is no OpenResty in .*: set OPENRESTY", result.errors)
    end)
  end)
end)
