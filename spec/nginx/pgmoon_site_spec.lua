-- The adapter under a site's own nginx configuration, and in the way that a gateway's connector uses pgmoon.
local cjson = require "cjson"
local files = require "spec.support.files"
local http = require "spec.support.http"
local kit = require "spec.nginx.kit"
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local secure = postgres.start { tls = true }
kit.database:sql "create schema gateway; create table gateway.routes as select 'ours' as name"

local function settings(database)
  return ("require('cjson').decode %q"):format(cjson.encode(database:address()))
end

-- It sets its schema only on a socket that says it is new.
local CONNECTOR = ([[
  local pgmoon = require "cistern.pgmoon"
  return function(sql)
    local config, phase = %s, ngx.get_phase()
    config.socket_type = phase:find "^init" and "luasocket" or "nginx"
    config.pool_size = 3
    local pg = pgmoon.new(config)
    assert(pg:connect())
    if pg.sock:getreusedtimes() == 0 then
      assert(pg:query "set schema 'gateway'; set time zone 'UTC';")
    end
    local rows = assert(pg:query(sql))
    assert(pg[pg.sock_type == "nginx" and "keepalive" or "disconnect"](pg))
    return rows[1].name
  end
]]):format(settings(kit.database))

local START = "STARTED = (STARTED or '') .. require('connector') 'table routes' .. ' '"
local SERVE = "reply(STARTED .. require('connector') 'table routes')"

describe("the adapter in a site", function()
  after_each(kit.stop)

  it("finds its schema at start-up and in every request", function()
    local server = kit.start {
      files = { ["connector.lua"] = CONNECTOR },
      init = START,
      init_worker = START,
      locations = { ["/"] = SERVE },
    }
    local requests = {}
    for n = 1, 20 do
      requests[n] = server.url .. "/"
    end
    for _, response in ipairs(http.all(requests)) do
      assert.equal('"ours ours ours"', response.body)
    end
  end)

  kit.needing(it, pending, "stream")("does so in a stream block", function()
    local server = kit.start {
      files = { ["connector.lua"] = CONNECTOR },
      stream = { init = START, init_worker = START, sessions = { ask = SERVE } },
    }
    for _ = 1, 3 do
      assert.equal("ours ours ours", kit.hear(server:dial "ask"))
    end
  end)

  local VERIFY = ([[
    local config = %s
    config.host, config.ssl, config.ssl_verify = "localhost", true, true
    local pg = require("cistern.pgmoon").new(config)
    local ok, message = pg:connect()
    local rows = ok and pg:query "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
    pg:keepalive()
    ngx.print(require("cjson").encode(message or rows[1].ssl))
  ]]):format(settings(secure))
  local TRUST = "lua_ssl_trusted_certificate trusted.crt;"

  it("verifies the server by the lua_ssl_trusted_certificate of the place", function()
    local location = "location = /%s { %s content_by_lua_block { %s } }"
    local server = kit.start {
      files = { ["trusted.crt"] = files.read(secure.certificate) },
      master_env = { HOME = "/nonexistent" },
      server = location:format("trusting", TRUST, VERIFY) .. location:format("bare", "", VERIFY),
    }
    assert.is_true(server:json "/trusting")
    assert.matches("set cafile, or in nginx lua_ssl_trusted_certificate", server:json "/bare", nil)
  end)

  it("looks for no client certificate in the home folder", function()
    local home = process.directory "home"
    process.check { "mkdir", home .. "/.postgresql" }
    files.write(home .. "/.postgresql/postgresql.crt", "not a certificate")
    local server = kit.start {
      files = { ["trusted.crt"] = files.read(secure.certificate) },
      master_env = { HOME = home },
      http = TRUST,
      locations = { ["/"] = VERIFY },
    }
    assert.is_true(server:json "/")
  end)

  it("refuses a revoked certificate, also if the workers cannot read lua_ssl_crl", function()
    local folder = process.directory "authority"
    files.write(folder .. "/index", "")
    files.write(folder .. "/ca.cnf", "[ca]\ndefault_ca = it\n[it]\ndatabase = index\ndefault_md = sha256\n")
    for _, action in ipairs { { "-revoke", secure.certificate }, { "-gencrl", "-crldays=2" } } do
      -- stylua: ignore
      process.check {
        "openssl", "ca", "-config", "ca.cnf", "-cert", secure.certificate, "-keyfile", secure.directory .. "/server.key",
        "-out", "revoked.crl", action[1], action[2], directory = folder,
      }
    end
    for _, is_gone in ipairs { false, true } do
      local server = kit.start {
        files = { ["trusted.crt"] = files.read(secure.certificate) },
        http = ("%s lua_ssl_crl %s/revoked.crl;"):format(TRUST, folder),
        locations = { ["/"] = VERIFY },
      }
      assert(not is_gone or os.remove(folder .. "/revoked.crl"))
      assert.matches(
        is_gone and "lua_ssl_crl that the workers' user can read" or "is revoked",
        server:json "/",
        nil
      )
      assert(is_gone or server:stop "QUIT")
    end
  end)

  kit.needing(it, pending, "stream")("and by that of a stream block", function()
    local server = kit.start {
      files = { ["trusted.crt"] = files.read(secure.certificate) },
      stream = { directives = TRUST, sessions = { first = VERIFY, second = VERIFY } },
    }
    assert.is_true(kit.hear(server:dial "first"))
    assert.is_true(kit.hear(server:dial "second"))
  end)

  it("allows a statement the place's longer lua_socket_read_timeout", function()
    local location = [[location = /%s { lua_socket_read_timeout %s; content_by_lua_block {
      local pg = require("cistern.pgmoon").new(%s)
      assert(pg:connect() and require("cistern").get("pgmoon"):configure { query_timeout = 0.05 })
      ngx.print((select(2, pg:query "select pg_sleep(0.3)")))
      pg:keepalive()
    } }]]
    local server = kit.start {
      server = location:format("report", "10m", settings(kit.database))
        .. location:format("page", "60s", settings(kit.database)),
    }
    assert.equal("1", server:text "/report")
    assert.matches("timeout$", server:text "/page", nil)
  end)

  it("ends a wait for a notification at lua_socket_read_timeout", function()
    local server = kit.start {
      server = ([[location = / { lua_socket_read_timeout 50ms; content_by_lua_block {
        local pg = require("cistern.pgmoon").new(%s)
        assert(pg:connect() and pg:query "listen quiet")
        ngx.print((select(2, pg:wait_for_notification())))
        pg:disconnect()
      } }]]):format(settings(kit.database)),
    }
    assert.equal("receive_message: failed to get type: timeout", server:text "/")
  end)

  it("never goes on without the settings that an object on LuaSocket had in an earlier request", function()
    local server = kit.start {
      init_worker = ([[
        local config = %s
        config.socket_type = "luasocket"
        PG = require("cistern.pgmoon").new(config)
        assert(PG:connect())
      ]]):format(settings(kit.database)),
      locations = {
        ["/set"] = [[reply(PG:query "set schema 'gateway'")]],
        ["/ask"] = [[reply { PG:query "select current_schema as name" }]],
        ["/connect"] = "reply(PG:connect())",
      },
      expected = "leak",
    }
    assert.is_true(server:json "/set")
    assert.matches("ended with the request that made them", server:json("/ask")[2], nil)
    assert.is_true(server:json "/connect")
    assert.same({ { name = "public" } }, server:json("/ask")[1])
  end)

  for _, phase in ipairs { "init", "init_worker" } do
    it("never goes on without the settings that were made in " .. phase, function()
      local server = kit.start {
        [phase] = ([[
          local config = %s
          config.socket_type = ngx.get_phase() == "init_worker" and "luasocket" or nil
          PG = require("cistern.pgmoon").new(config)
          assert(PG:connect() and PG:query "set schema 'gateway'")
        ]]):format(settings(kit.database)),
        locations = { ["/ask"] = [[reply { PG:query "select current_schema as name" }]] },
        expected = "leak",
      }
      assert.matches("ended with the request that made them", server:json("/ask")[2], nil)
    end)
  end

  local SHARED = ([[
    POOL = require("cistern.pgmoon.pool").PostgresPool(%s)
    assert(POOL:connect())
    function TENANT()
      return assert(POOL:query "select coalesce(current_setting('app.tenant', true), '') as name")[1].name
    end
  ]]):format(settings(kit.database))
  local OPEN = [[assert(POOL:query "begin; set local app.tenant = 'a'")]]

  it("keeps a PostgresPool's transaction from the request that gets its handler's coroutine", function()
    local behind = nginx.start {
      locations = {
        ["/held"] = "while not package.loaded.go do ngx.sleep(0.01) end",
        ["/go"] = "package.loaded.go = true",
      },
    }
    local server = kit.start {
      init = SHARED,
      server = ("location = /held { access_by_lua_block { %s } proxy_pass %s; }"):format(OPEN, behind.url),
      locations = { ["/ask"] = "reply(TENANT())" },
      expected = "leak",
    }
    local held = server:send "/held"
    kit.await_sessions(1, "state = 'idle in transaction'")
    for _ = 1, 5 do
      assert.equal("", server:json "/ask")
    end
    behind:get "/go"
    assert.equal(200, held:response().status)
    behind:stop()
  end)

  it("keeps it through a request's phases and coroutines, and from its threads and subrequests", function()
    local server = kit.start {
      init = SHARED,
      http = "lua_thread_cache_max_entries 0;",
      server = ([[location = /phases {
        rewrite_by_lua_block { %s }
        content_by_lua_block {
          local function in_thread(body)
            return select(2, assert(ngx.thread.wait(ngx.thread.spawn(body))))
          end
          local own = in_thread(function()
            assert(POOL:query "begin; set local app.tenant = 'b'")
            local found = coroutine.wrap(TENANT)()
            return POOL:query "rollback" and found
          end)
          local found = { TENANT(), coroutine.wrap(TENANT)(), in_thread(TENANT), own, ngx.location.capture("/ask").body }
          assert(POOL:query "rollback")
          ngx.print(table.concat(found, ","))
        }
      }]]):format(OPEN),
      locations = { ["/ask"] = "ngx.print(TENANT())" },
    }
    assert.equal("a,a,,b,", server:text "/phases")
  end)

  it("leaves a request connected when another gives their object back, and ngx.ctx as it was", function()
    local server = kit.start {
      init = ("PG = require('cistern.pgmoon').new(%s)"):format(settings(kit.database)),
      locations = {
        ["/long"] = [[
          assert(PG:connect() and PG:query "begin" and PG:query "select from gate")
          reply { PG:query "commit", PG:keepalive(), select(2, PG:query "select 1"), ngx.ctx }
        ]],
        ["/short"] = "reply(PG:connect() and PG:query 'select 1' and PG:keepalive())",
      },
    }
    kit.close_gate()
    local long = server:send "/long"
    kit.await_sessions(1, "wait_event = 'relation'")
    assert.equal(1, server:json "/short")
    kit.open_gate()
    assert.equal('[true,1,"not connected",{}]', long:response().body)
  end)

  it("keeps a key that is added to a JSON array, in the site's lua-cjson", function()
    local server = kit.start {
      locations = {
        ["/"] = [[
          local value = require("cistern.pgmoon.json").decode_json "[]"
          value.colour = "red"
          reply(value)
        ]],
        ["/marked"] = [[
          local set = cjson.decode_array_with_array_mt
          if set then set(true) end
          reply { cjson.encode(cjson.decode "[]"), cjson.encode(require("cistern.pgmoon.json").decode_json "[]") }
        ]],
      },
    }
    assert.same({ colour = "red" }, server:json "/")
    local written = server:json "/marked"
    assert.equal(written[1], written[2])
  end)

  it("writes an empty table as the site's lua-cjson is set to", function()
    local server = kit.start {
      locations = {
        ["/"] = [[
          local set = cjson.encode_empty_table_as_object
          if set then set(false) end
          local value = { list = {} }
          reply { require("cistern.pgmoon.json").encode_json(value, tostring), cjson.encode(value) }
        ]],
      },
    }
    local written = server:json "/"
    assert.equal(written[2], written[1])
  end)
end)
