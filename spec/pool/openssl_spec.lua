local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

describe("in a host that has a libssl of its own, a pool", function()
  it("leaves libpq's TLS sessions to libpq's", function()
    local server = postgres.start { tls = true }
    finally(function()
      server:stop()
    end)
    local library = process.directory "other" .. "/libssl.so.0"
    process.check {
      os.getenv "CC" or "cc",
      "-shared",
      "-fPIC",
      "-o",
      library,
      "-Wl,--version-script=" .. process.file("versions", "OTHER { global: SSL_pending; };"),
      process.file("other.c", "#include <stdlib.h>\nint SSL_pending(void *ssl) { abort(); }"),
    }
    local source = [[
      local pool = assert(require("cistern").pool { url = arg[1], acquire_timeout = 30 })
      print(assert(pool:query "select ssl from pg_stat_ssl where pid = pg_backend_pid()")[1].ssl)
    ]]
    local command = process.lua { server:url_with { sslmode = "require" }, source = source }
    command.env.LD_PRELOAD = (command.env.LD_PRELOAD or "") .. " " .. library
    assert.equal("true\n", process.check(command))
  end)
end)
