-- A script that recurses without end fails, and never crashes its process, however small the default stack.
local process = require "spec.support.process"

local function cistern(...)
  local command = process.lua { "lua/bin/cistern", ... }
  for i, word in ipairs { "sh", "-c", 'ulimit -s 128 && exec "$@"', "sh" } do
    table.insert(command, i, word)
  end
  return process.run(command)
end

local function script(body)
  return process.file("policy.lua", "return function(s)\n" .. body .. "\nend")
end

local function fails(status, cause, run)
  assert.equal(status, run.status)
  assert.matches("policy%.lua.*" .. cause, run.output .. run.errors)
end

local GSUB = "local function f(text) return (text:gsub('a', f)) end f('a')"

describe("endless recursion in a policy", function()
  for name, body in pairs {
    ["string.gsub"] = GSUB,
    ["string.gsub and __index"] = "setmetatable({}, { __index = function(t, k) return k:gsub('a', t) end }).a()",
    ["table.sort"] = "local function f() table.sort({ 2, 1 }, f) end f()",
    ["__tostring"] = "tostring(setmetatable({}, { __tostring = function(o) return ('%s'):format(o) end }))",
    ["C functions alone"] = "os.time(setmetatable({}, { __index = os.time }))",
  } do
    it("is an error through " .. name, function()
      fails(1, "stack overflow", cistern("check", script(body)))
    end)
  end

  it("is an error in a pattern", function()
    fails(1, "too complex", cistern("check", script "('a'):rep(1e5):match(('a?'):rep(1e5))"))
  end)

  it("is an error at the top level", function()
    fails(1, "stack overflow", cistern("check", process.file("policy.lua", GSUB)))
  end)

  it("is an error in deeply nested source", function()
    local run = cistern("check", script(("return function() "):rep(1000) .. ("end "):rep(1000)))
    assert.equal(1, run.status)
    assert.truthy(run.errors:find "syntax levels" or run.errors:find "overflow" or run.errors:find "C levels")
  end)

  it("is an error in a rehearsal", function()
    local trace = process.file("trace.csv", "10:00:00,5\n10:00:05,5\n")
    fails(1, "stack overflow", cistern("simulate", script(GSUB), "--trace", trace, "--no-compare"))
  end)
end)
