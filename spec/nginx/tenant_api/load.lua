-- Many tenants at work on the example's API at once. Each client is a coroutine that knows the exact text of every
-- answer, and raises at a wrong one. All tenants count their ids from the same start, so they collide.
local http = require "spec.support.http"
local socket = require "socket"

local EXACT =
  '"id":1874520963100274689,"rate":0.12345678901234567890123,"l":[],"o":{},"none":null,"text":"é😀"'
local EVENTS = "/documents?limit=3&where=%7B%22event%22:true%7D&after="

local Load = {}
Load.__index = Load

local function shown(id, body, version)
  return ('{"id":%s,"body":%s,"version":%d}'):format(id, body, version)
end

local function same(wanted, found)
  if wanted ~= found then
    error(("wanted %s\nfound  %s"):format(wanted, found), 2)
  end
end

function Load:call(tenant, line, body)
  local response = coroutine.yield(http.send(self.site:request(tenant.token, line, body)))
  self.requests = self.requests + 1
  self.statuses[response.status] = (self.statuses[response.status] or 0) + 1
  return response.status .. " " .. response.body:gsub("\n$", "")
end

function Load:create(tenant, body)
  local answer = self:call(tenant, "POST /documents", body)
  local id = answer:match '"id":(%d+)'
  same("201 " .. shown(id, body, 1), answer)
  return id
end

-- Takes a document through its whole life.
function Load:edit(tenant)
  local body = ('{"tenant":"%s",%s}'):format(tenant.name, EXACT)
  local id = self:create(tenant, body)
  local path = " /documents/" .. id
  same("200 " .. shown(id, body, 1), self:call(tenant, "GET" .. path))
  body = body:gsub("}$", ',"ref":9223372036854775807}')
  same(
    "200 " .. shown(id, body, 2),
    self:call(tenant, "PATCH" .. path .. "?version=1", '{"ref":9223372036854775807}')
  )
  same("409", self:call(tenant, "PUT" .. path .. "?version=1", "{}"):sub(1, 3))
  body = ('{%s,"by":"%s"}'):format(EXACT, tenant.name)
  same("200 " .. shown(id, body, 3), self:call(tenant, "PUT" .. path .. "?version=2", body))
  same("204 ", self:call(tenant, "DELETE" .. path .. "?version=3"))
  same("404", self:call(tenant, "GET" .. path):sub(1, 3))
end

-- Adds an event, then races the tenant's other writer to add 1 to a counter.
function Load:write(tenant)
  local id = self:create(tenant, tenant.event)
  tenant.created[#tenant.created + 1] = id
  local least = tenant.count
  local answer = self:call(tenant, "GET /documents/1")
  local count = assert(tonumber(answer:match '"n":(%d+)'), answer)
  same("200 " .. shown(1, tenant.counter:format(count), count + 1), answer)
  assert(count >= least, "a read missed a write that had been confirmed")
  answer = self:call(tenant, "PATCH /documents/1?version=" .. count + 1, ('{"n":%d}'):format(count + 1))
  if answer:find "^409" then
    self.lost_races = self.lost_races + 1
  else
    same("200 " .. shown(1, tenant.counter:format(count + 1), count + 2), answer)
    tenant.count = tenant.count + 1
  end
end

-- Reads the next page of events. True if it had any.
function Load:follow(tenant)
  local answer, page = self:call(tenant, "GET " .. EVENTS .. (tenant.seen[#tenant.seen] or 0)), {}
  for id in answer:gmatch '"id":(%d+)' do
    tenant.seen[#tenant.seen + 1], page[#page + 1] = id, shown(id, tenant.event, 1)
  end
  same(('200 {"documents":[%s]}'):format(table.concat(page, ",")), answer)
  return #page > 0
end

function Load:resume(client, response)
  local resumed, pending = coroutine.resume(client, response)
  if not resumed then
    error(debug.traceback(client, pending), 0)
  elseif pending then
    self.waiting[pending.connection] = { client = client, pending = pending }
  end
end

function Load:spawn(body)
  self:resume(coroutine.create(body))
end

---Keeps the clients going until `is_done` returns true, for at most a minute.
function Load:run(is_done)
  local deadline = socket.gettime() + 60
  while not is_done() do
    assert(socket.gettime() < deadline, "the load ran for a minute")
    local connections = {}
    for connection in pairs(self.waiting) do
      connections[#connections + 1] = connection
    end
    for _, connection in ipairs((socket.select(connections, nil, 0.02))) do
      local waiter = self.waiting[connection]
      self.waiting[connection] = nil
      self:resume(waiter.client, waiter.pending:response())
    end
  end
end

---Until this many more requests have been answered.
function Load:run_for(requests)
  local target = self.requests + requests
  self:run(function()
    return self.requests >= target
  end)
end

---Until a child process has ended. Returns its output, or raises if it failed.
function Load:run_during(child)
  self:run(function()
    return not child:running()
  end)
  assert(child.status == 0, child:output())
  return child:output()
end

function Load:drain()
  self:run(function()
    return not next(self.waiting)
  end)
end

---Stops, and checks that no increment was lost, and that each tenant's pages had each of its events once.
function Load:finish()
  self.stopped = true
  self:drain()
  for _, tenant in ipairs(self.tenants) do
    self:spawn(function()
      repeat
      until not self:follow(tenant)
      table.sort(tenant.created, function(a, b)
        return tonumber(a) < tonumber(b)
      end)
      assert(tenant.count > 0 and #tenant.created > 0, "a tenant was never served")
      same(table.concat(tenant.created, " "), table.concat(tenant.seen, " "))
      same(
        "200 " .. shown(1, tenant.counter:format(tenant.count), tenant.count + 1),
        self:call(tenant, "GET /documents/1")
      )
    end)
  end
  self:drain()
end

---Adds the tenants, and starts four clients for each. They advance only within the methods above.
function Load.start(site, count, prefix)
  local self = { site = site, tenants = {}, waiting = {}, requests = 0, statuses = {}, lost_races = 0 }
  setmetatable(self, Load)
  local sql = "select name, add_tenant(name) as token from generate_series(1, %d) n, concat('%s ', n) name"
  for index, row in ipairs(site.database:sql(sql:format(count, prefix or "load"))) do
    local tenant = { name = row.name, token = row.token, created = {}, seen = {}, count = 0 }
    tenant.event = ('{"tenant":"%s","event":true}'):format(row.name)
    tenant.counter = ('{"tenant":"%s","n":%%d}'):format(row.name)
    self.tenants[index] = tenant
    self:spawn(function()
      same("1", self:create(tenant, tenant.counter:format(0)))
      for _, step in ipairs { self.edit, self.write, self.write, self.follow } do
        self:spawn(function()
          repeat
            step(self, tenant)
          until self.stopped
        end)
      end
    end)
  end
  return self
end

return Load
