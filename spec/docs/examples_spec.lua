-- Runs the code in the README and the manual's whole examples, as written but for where things listen.
local files = require "spec.support.files"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local testing = require "cistern.policy.testing"

local database = postgres.shared()
local WITH_POOL =
  "local cistern = require 'cistern'; local pool = assert(cistern.pool { url = os.getenv 'DATABASE_URL' })\n"

local function blocks(page, language)
  local list = {}
  for text in files.read(paths.root .. "/" .. page):gmatch("```" .. language .. "\n(.-)```") do
    list[#list + 1] = text
  end
  return list
end

local function block_with(page, words)
  for _, text in ipairs(blocks(page, "lua")) do
    if text:find(words, 1, true) then
      return text
    end
  end
  error(("%s has no example with %s"):format(page, words))
end

local function replace(text, pattern, replacement)
  local changed, count = text:gsub(pattern, function()
    return replacement
  end)
  assert(count == 1, "the example no longer has " .. pattern)
  return changed
end

local function run(source, directory)
  return process.check(
    process.lua { source = source, directory = directory, env = { DATABASE_URL = database.url } }
  )
end

describe("the manual", function()
  before_each(function()
    database:sql [[drop table if exists items, stock, tags, orders;
      create table items as select 42 as id, 'teapot' as name;
      create table stock (id int primary key, n int); insert into stock values (42, 10);
      create table orders (id serial, item int)]]
  end)

  it("starts with a program and a policy that work", function()
    local directory, code = process.directory "readme", blocks("README.md", "lua")
    files.write(directory .. "/festival.lua", code[2])
    assert.equal("teapot\n", run(code[1], directory))
    assert.equal(9, database:number "select n from stock")
  end)

  for _, page in ipairs { "docs/lua.md", "docs/postgresql.md" } do
    it("has examples that hold in " .. page, function()
      local code = blocks(page, "lua")
      assert.is_true(#code >= 4)
      for _, source in ipairs(code) do
        -- These two have tests of their own.
        if not source:find 'require "luv"' and not source:find "pool:listen" then
          run(WITH_POOL .. source)
        end
      end
    end)
  end

  it("has policies that run", function()
    for _, page in ipairs { "policies", "sizing", "overload" } do
      local count = 0
      for _, source in ipairs(blocks("docs/" .. page .. ".md", "lua")) do
        if source:find "return policy%." or source:find "^return function" then
          local script = process.file("policy.lua", "local policy = require 'cistern.policy'\n" .. source)
          local pool = assert(testing.pool(script, { timezone = "Asia/Shanghai" }))
          local locks = { waiting = 8, blockers = { { blocked = 8, blocked_ours = 8, blocking_for = 5 } } }
          pool:at("2026-11-11 00:30", { utilization = 1, locks = locks })
          assert(
            pool.max > 10 or next(pool.settings.clients or {}) or (pool.settings.query_timeout or 60) < 60,
            "it neither grows the pool, nor sets a rule or a shorter timeout"
          )
          count = count + 1
        end
      end
      assert(count > 0, page)
    end
  end)

  it("has an nginx configuration that works", function()
    local config = blocks("docs/nginx.md", "nginx")[1]
    local server = nginx.start {
      env = { DATABASE_URL = database.url },
      http = assert(config:match "\nhttp {(.-)\n  server {"),
      server = assert(config:match "\n  server {(.*)\n  }\n}"),
    }
    finally(function()
      server:stop()
    end)
    assert.same({ { name = "teapot" } }, server:json "/items")
  end)

  it("has a program for luv that works", function()
    local source =
      replace(block_with("docs/lua.md", 'require "luv"'), '"postgresql://.-"', "os.getenv 'DATABASE_URL'")
    assert.equal("42\n", run(source))
  end)

  it("has a listener that works", function()
    local around = [[
      local function reload_prices() assert(pool:query "notify prices, '9.50'") end
      local function update_price(price) io.write(price) pool:close() end
    ]]
    assert.equal("9.50", run(WITH_POOL .. around .. block_with("docs/postgresql.md", "pool:listen")))
  end)

  it("has a program for pgmoon's API that works", function()
    local source = replace(blocks("docs/pgmoon.md", "lua")[1], "new {.-}", "new { pool = pool }")
    assert.equal("teapot", run(WITH_POOL .. source .. "io.write(rows[1].name)"))
  end)

  it("has a task for workers that works", function()
    database:sql [[create or replace function sales(year int, month int, out total int)
      language sql as 'select year + month']]
    local directory, code = process.directory "workers", blocks("docs/workers.md", "lua")
    files.write(
      directory .. "/reports.lua",
      "local function render(rows) return rows[1].total end\n" .. code[1]
    )
    local source = WITH_POOL .. "package.path = './?.lua;' .. package.path\n" .. code[2]
    assert.equal("2037", run(source .. "io.write(report or err)", directory))
  end)

  it("has a C program that works", function()
    local program = process.directory "c" .. "/first"
    local source = process.file("first.c", blocks("docs/c.md", "c")[1])
    -- stylua: ignore
    process.check {
      "cc", "-Wall", "-Wextra", "-Werror", source, "-I" .. paths.root .. "/core/include", "-L" .. paths.build, "-lcistern",
      "-o", program, os.getenv "ASAN_OPTIONS" and "-fsanitize=address,undefined" or nil,
    }
    local env = { DATABASE_URL = database.url, LD_LIBRARY_PATH = paths.build }
    assert.equal("teapot\n", process.check { program, env = env })
  end)
end)
