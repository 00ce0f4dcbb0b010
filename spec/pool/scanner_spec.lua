local core = require "cistern.core"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local SEED = tonumber(os.getenv "SEED") or 8
local random = math.random

local function pick(list)
  return list[random(#list)]
end

describe("the SQL scanner", function()
  local open = pools.opener(database)

  it("knows where a statement ends", function()
    for text, count in pairs {
      [" ;; -- a; b\n/* c; /* d; */ e; */"] = 0,
      ["create rule r as on insert to t do (select 1; select 2); select 3"] = 2,
      ["create function f() returns int begin atomic select case when true then 1 end as end; select 2 case; end; end"] = 2,
      ["select a$b$; select $1; select $b$; $c$ $b$"] = 3,
      ["select e'a'\n'\\';'; select 'a' '\\'; select 3"] = 3,
    } do
      assert.equal(count, #core.scan_statements(text), text)
    end
  end)

  it("reads quotes as the server does, wherever text is looked at", function()
    local pool, lines = open(), {}
    assert(pool:copy_out("copy (select $$it's from stdin$$) to stdout", function(data)
      lines[#lines + 1] = data
    end))
    assert.same({ "it's from stdin\n" }, lines)
    local old = pool:with { settings = { escape_string_warning = false } }
    local conn = assert(old:acquire())
    assert(conn:query "set standard_conforming_strings = off")
    assert.equal(2, #assert(conn:script [[select 'a\'; b'; select 2]]).results)
    assert(conn:query "set client_encoding = sjis")
    assert.equal(2, #assert(conn:script "select e'\149\\'; select 2").results)
    conn:release()
  end)

  describe("on random text, from seed " .. SEED, function()
    local INSIDE = { ";", "'", '"', "\\", "$", "$$", "$a$", "--", "/*", "*/", "\n", " ", "é", "(", "commit" }

    local function jumble(most)
      local parts = {}
      for i = 1, random(0, most) do
        parts[i] = pick(INSIDE)
      end
      return table.concat(parts)
    end

    before_each(function()
      math.randomseed(SEED)
    end)

    it("splits a script where the server does", function()
      local pool, observer, accepted = open(), database:connect(), 0
      local forms =
        { "'%s'", "e'%s'", "$$%s$$", "$a$%s$a$", '1 "%s"', "1 /*%s*/", "1 --%s\n", "u&'%s'", "1 a%s" }
      for _ = 1, 2000 do
        local statements = {}
        for i = 1, random(2, 3) do
          statements[i] = "select " .. pick(forms):format(jumble(3))
        end
        local text = table.concat(statements, ";")
        local valid, expected = pcall(observer.sql, observer, text)
        local rows = not text:find "commit" and pool:script(text)
        if rows ~= false then
          assert.equal(valid, rows ~= nil, text)
          assert.equal(valid and next(expected[1]) or nil, rows and rows.columns[1], text)
          accepted = accepted + (valid and 1 or 0)
        end
      end
      observer:close()
      assert.is_true(accepted > 200)
    end)

    it("covers every byte, and ends", function()
      for _ = 1, 20000 do
        local text = pick { "", "select ", "set ", "do ", "u&", "e", "1e", "select 1 order by " }
          .. jumble(12)
        local kind, at = nil, 1
        while kind ~= "end" do
          local before, _ = at, nil
          kind, _, at = core.scan(text, at)
          assert(at > before or kind == "end", text)
        end
        assert(at == #text + 1 and #core.scan_statements(text) <= #text, text)
      end
    end)
  end)
end)
