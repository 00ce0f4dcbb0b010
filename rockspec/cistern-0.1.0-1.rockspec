rockspec_format = "3.0"
package = "cistern"
version = "0.1.0-1"

-- `luarocks make` builds the checkout. `make rock` fills in the checkout's own URL.
source = { url = "git+file://." }

description = {
  summary = "A PostgreSQL connection pool and worker thread pool, resized by Lua policies",
  detailed = "For Lua 5.4 and LuaJIT: blocks in a plain script, and yields in nginx, cqueues and luv.",
  license = "MIT",
  labels = { "postgresql", "database", "nginx", "openresty", "threads" },
}

supported_platforms = { "linux" }

dependencies = { "lua >= 5.1, < 5.5", "lua-cjson", "argparse" }

-- The header's directory varies, so the build looks for it itself.
external_dependencies = { PQ = { library = "pq" } }

build = {
  type = "make",
  build_target = "rock-build",
  install_target = "rock-install",
  variables = {
    BUILD = "build/rock",
    CFLAGS = "$(CFLAGS)",
    PQ_INCDIR = "$(PQ_INCDIR)",
    PQ_LIBDIR = "$(PQ_LIBDIR)",
    PQ_DIR = "$(PQ_DIR)",
    ROCK_LUA = "$(LUA)",
    ROCK_LUA_INCDIR = "$(LUA_INCDIR)",
    ROCK_LUADIR = "$(LUADIR)",
    ROCK_LIBDIR = "$(LIBDIR)",
    ROCK_BINDIR = "$(BINDIR)",
  },
  copy_directories = { "docs" },
}

test = { type = "command", command = "make test" }
