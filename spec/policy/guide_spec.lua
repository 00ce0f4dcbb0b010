-- Follows docs/guide.md: saves its files, runs its commands, and looks for the output that it quotes.
local files = require "spec.support.files"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local PROGRAMS = {
  cistern = ("%s '%s/lua/bin/cistern'"):format(paths.runtime, paths.root),
  busted = paths.runtime .. ' "$(command -v busted)"',
  ["lua5.4"] = paths.runtime,
}

describe("the guide", function()
  it("works as it is written", function()
    local directory = process.directory "guide"
    local env = process.lua({ env = { DATABASE_URL = postgres.shared().url } }).env
    local output, commands = "", 0
    for language, text in files.read(paths.root .. "/docs/guide.md"):gmatch "```(%a+)\n(.-)```" do
      if language == "sh" then
        output = process.check { "sh", "-c", (text:gsub("^%S+", PROGRAMS)), directory = directory, env = env }
        commands = commands + 1
      elseif language == "text" then
        assert.matches(text, output, 1, true)
      else
        files.write(directory .. "/" .. (text:match "^%-%- (%S+)\n" or "last-year.csv"), text)
      end
    end
    assert.equal(5, commands)
    assert.matches("would set .*max = %d+", output)
    assert.matches("double 11", files.read(directory .. "/rehearsal.html"))
  end)
end)
