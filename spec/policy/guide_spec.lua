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
    local outputs = {}
    for language, text in files.read(paths.root .. "/docs/guide.md"):gmatch "```(%a+)\n(.-)```" do
      if language == "sh" then
        local command = text:gsub("^%S+", PROGRAMS)
        outputs[#outputs + 1] = process.check { "sh", "-c", command, directory = directory, env = env }
      elseif language == "text" then
        assert.matches(text, outputs[#outputs], 1, true)
      else
        files.write(directory .. "/" .. text:match "^%-%- (%S+)\n", text)
      end
    end
    assert.equal(7, #outputs)
    local rehearsal, trial, review = outputs[5], outputs[6], outputs[7]
    assert.matches("no policy", rehearsal)
    assert.matches("1,200 requests", rehearsal)
    assert.matches("double 11", files.read(directory .. "/rehearsal.html"))
    assert.matches("would set .*max = %d+", trial)
    assert.matches("checkout", review)
    assert.matches("checkout.*festival.lua", files.read(directory .. "/review.html"))
  end)
end)
