-- Runs the code in the README and in the manual's first pages, as it is written.
local files = require "spec.support.files"
local lfs = require "lfs"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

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

local function run(source, directory)
  return process.check(
    process.lua { source = source, directory = directory, env = { DATABASE_URL = database.url } }
  )
end

describe("the manual", function()
  before_each(function()
    database:sql [[drop table if exists items, stock, tags;
      create table items as select 42 as id, 'teapot' as name;
      create table stock (id int primary key, n int); insert into stock values (42, 10)]]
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
        run(WITH_POOL .. source)
      end
    end)
  end

  it("has a C program that works", function()
    local program = process.directory "c" .. "/first"
    local source = process.file("first.c", blocks("docs/c.md", "c")[1])
    -- stylua: ignore
    process.check {
      "cc", "-Wall", "-Wextra", "-Werror", source, "-I" .. paths.root .. "/core/include", "-L" .. paths.build, "-lcistern",
      "-o", program,
    }
    local env = { DATABASE_URL = database.url, LD_LIBRARY_PATH = paths.build }
    assert.equal("teapot\n", process.check { program, env = env })
  end)

  it("links only to files and headings that exist", function()
    local pages, broken = { "README.md" }, {}
    for name in lfs.dir(paths.root .. "/docs") do
      pages[#pages + 1] = name:find "%.md$" and "docs/" .. name or nil
    end
    for _, page in ipairs(pages) do
      local own = paths.root .. "/" .. page
      for target, anchor in files.read(own):gsub("```.-```", ""):gmatch "%]%(([^):#]*)#?([^):]*)%)" do
        local path = target == "" and own or own:match ".*/" .. target
        local found = lfs.attributes(path) and anchor == ""
        if lfs.attributes(path) and not found then
          for heading in ("\n" .. files.read(path)):gmatch "\n#+ ([^\n]*)" do
            found = found or heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-") == anchor
          end
        end
        broken[#broken + 1] = not found and ("%s: %s#%s"):format(page, target, anchor) or nil
      end
    end
    assert.same({}, broken)
  end)
end)
