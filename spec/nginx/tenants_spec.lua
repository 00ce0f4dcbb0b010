local kit = require "spec.nginx.kit"
local pgbouncer = require "spec.support.pgbouncer"

local TENANTS, REQUESTS = 20, 20000

kit.database:sql(([[
  create table bills as select 't' || n as tenant from generate_series(1, %d) n;
  alter table bills enable row level security; grant select on bills to public;
  create policy own on bills using (tenant = current_setting('app.tenant', true));
  create function become(t text) returns text language plpgsql as $$
    begin return set_config('app.tenant', t, false); end $$]]):format(TENANTS))

-- Each way gives the rows that its tenant sees. A stranger, who names none, must see no row.
local WAYS = [[
local pool = require("cistern").get "shop"
local SQL = "select tenant from bills"
local function become_and_read(conn, tenant)
  assert(conn:query("select become($1)", tenant))
  ngx.sleep(0.001)
  return assert(conn:query(SQL))
end
local function through_adapter(work)
  local pg = require("cistern.pgmoon").new { pool = pool }
  assert(pg:connect())
  local rows = work(pg)
  assert(pg:keepalive())
  return rows
end
local ways = {}
function ways.view(tenant)
  return assert(pool:with({ settings = { ["app.tenant"] = tenant } }):query(SQL))
end
function ways.lease(tenant)
  local conn = assert(pool:acquire())
  local rows = become_and_read(conn, tenant)
  conn:release()
  return rows
end
function ways.transaction(tenant)
  return assert(pool:transaction(function(conn) return become_and_read(conn, tenant) end))
end
function ways.stranger()
  return assert(pool:query(SQL))
end
function ways.adapter(tenant)
  return through_adapter(function(pg) return become_and_read(pg, tenant) end)
end
function ways.adapter_transaction(tenant)
  return through_adapter(function(pg)
    assert(pg:query "begin")
    local rows = become_and_read(pg, tenant)
    assert(pg:query "commit")
    return rows
  end)
end
local common = require("cistern.pgmoon").new { pool = pool }
function ways.shared_object(tenant)
  assert(common.base or common:connect())
  return become_and_read(common, tenant)
end
function ways.adapter_stranger()
  return through_adapter(function(pg) return assert(pg:query(SQL)) end)
end
return ways]]

local LOCATIONS = {
  ["/bills"] = [[
    local seen = {}
    for i, row in ipairs(require("ways")[ngx.var.arg_way](ngx.var.arg_tenant)) do seen[i] = row.tenant end
    local body = "[" .. table.concat(seen, ",") .. "]\n"
    ngx.header.content_length = #body
    ngx.print(body)]],
  -- Each tenant has two clients, which send their requests one after another.
  ["/visit"] = [[
    ngx.req.read_body()
    local plan, tally, clients = cjson.decode(ngx.req.get_body_data()), { right = 0, wrong = 0 }, {}
    for client = 1, 2 * plan.tenants do
      clients[client] = ngx.thread.spawn(function()
        local tenant, socket = "t" .. client % plan.tenants + 1, ngx.socket.tcp()
        assert(socket:connect("127.0.0.1", ngx.var.server_port))
        for n = 1, plan.requests / 2 / plan.tenants do
          local way = plan.ways[(n + client) % #plan.ways + 1]
          assert(socket:send(("GET /bills?way=%s&tenant=%s HTTP/1.1\r\nHost: shop\r\n\r\n"):format(way, tenant)))
          assert(socket:receiveuntil "\r\n\r\n"())
          local verdict = socket:receive() == (way:find "stranger" and "[]" or "[" .. tenant .. "]") and "right" or "wrong"
          tally[verdict] = tally[verdict] + 1
        end
      end)
    end
    for _, client in ipairs(clients) do assert(ngx.thread.wait(client)) end
    reply(tally)]],
}

describe(TENANTS .. " tenants in nginx see only their own rows", function()
  local function visit(url, requests, ways)
    local server = kit.start {
      url = url,
      init = [[assert(cistern.pool { name = "shop", url = url, init_sql = "set role pg_monitor", acquire_timeout = 60 })]],
      files = { ["ways.lua"] = WAYS },
      locations = { ["/bills"] = LOCATIONS["/bills"], ["/visit"] = LOCATIONS["/visit"] },
    }
    local plan = require("cjson").encode { tenants = TENANTS, requests = requests, ways = ways }
    local tally = server:json("/visit", { method = "POST", body = plan, timeout = 200 })
    assert.same({ right = requests, wrong = 0 }, tally)
  end

  after_each(kit.stop)

  it("through the native API", function()
    visit(nil, REQUESTS, { "view", "lease", "stranger", "transaction" })
  end)

  it("through the adapter", function()
    visit(nil, REQUESTS, { "adapter", "adapter_stranger", "adapter", "adapter_transaction" })
  end)

  it("through one adapter object that all requests share", function()
    visit(nil, REQUESTS / 10, { "shared_object", "stranger" })
  end)

  it("through both, behind PgBouncer in transaction mode", function()
    local bouncer = pgbouncer.start(kit.database, { default_pool_size = 4 })
    visit(
      bouncer.url,
      REQUESTS / 10,
      { "view", "stranger", "transaction", "adapter_transaction", "adapter_stranger" }
    )
    bouncer:stop()
  end)
end)
