local files = require "spec.support.files"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

--- Runs the check on a tree that has only these files.
local function check(tree)
  local root = process.directory "layers"
  process.check { "mkdir", "-p", root .. "/core", root .. "/lua/cistern" }
  for path, text in pairs(tree) do
    process.check { "mkdir", "-p", root .. "/" .. path:match ".*/" }
    files.write(root .. "/" .. path, text)
  end
  local result = process.run { "lua5.4", paths.root .. "/scripts/layers.lua", directory = root }
  return result.status == 0, result.errors
end

describe("the check of layers", function()
  it("passes uses that point down, and a require in a comment or a message", function()
    assert.same({ true, "" }, {
      check {
        ["core/base/list.h"] = "",
        ["core/pool/pool.h"] = '#include "base/list.h"\n',
        ["core/engine/state.h"] = '#include "pool/pool.h"\n',
        ["lua/cistern/query/copy.lua"] = '-- require "cistern.cli"\nerror \'first require("cistern.cli")\'\n',
        ["lua/cistern/cli/init.lua"] = "",
      },
    })
  end)

  for what, case in pairs {
    ["an include that points up"] = {
      { ["core/pool/pool.c"] = '#include "engine/state.h"\n', ["core/engine/state.h"] = "" },
      "core/pool/pool.c uses core/engine/state.h, which core/pool may not\n",
    },
    ["a private header in the binding"] = {
      { ["lua/binding/sql.c"] = '#include "pg/sql.h"\n', ["core/pg/sql.h"] = "" },
      "lua/binding/sql.c uses core/pg/sql.h, which lua/binding may not\n",
    },
    ["a call that reaches up through the public API"] = {
      {
        ["core/engine/query.c"] = "\nvoid f(void) {\n    cistern_unlisten(0, 0);\n}\n",
        ["core/listen/listener.c"] = "\nvoid cistern_unlisten(void *listener,\n    char *name) {\n}\n",
      },
      "core/engine/query.c uses core/listen/listener.c, which core/engine may not\n",
    },
    ["a late require that points up"] = {
      {
        ["lua/cistern/query/copy.lua"] = 'return function()\n  return pcall(require, "cistern.cli")\nend\n',
        ["lua/cistern/cli/init.lua"] = "",
      },
      "lua/cistern/query/copy.lua uses lua/cistern/cli/init.lua, which lua/cistern/query may not\n",
    },
    ["a circle within a folder"] = {
      {
        ["core/engine/a.c"] = '#include "engine/b.h"\n',
        ["core/engine/a.h"] = "",
        ["core/engine/b.c"] = '#include "engine/a.h"\n',
        ["core/engine/b.h"] = "",
      },
      "a circle: core/engine/a -> core/engine/b -> core/engine/a\n",
    },
    ["a folder that the table lacks"] = { { ["core/new/x.c"] = "" }, "core/new/x.c is in no layer\n" },
  } do
    it("refuses " .. what, function()
      assert.same({ false, case[2] }, { check(case[1]) })
    end)
  end
end)
