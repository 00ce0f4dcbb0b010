-- What the project's Markdown files point at must exist.
local files = require "spec.support.files"
local lfs = require "lfs"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local function prose(path)
  return (files.read(path):gsub("```.-```", ""))
end

local function has_heading(path, anchor)
  for heading in ("\n" .. prose(path)):gmatch "\n#+ ([^\n]*)" do
    if heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-") == anchor then
      return true
    end
  end
  return false
end

-- Gives `exists` the page's path and the captures of each match of the pattern, in every page.
local function check_all(pattern, exists)
  local command = { "find", "README.md", "CHANGELOG.md", "docs", "bench", "examples", "-name", "*.md" }
  local checked, broken = 0, {}
  command.directory = paths.root
  for page in process.check(command):gmatch "[^\n]+" do
    local path = paths.root .. "/" .. page
    for first, second in prose(path):gmatch(pattern) do
      checked = checked + 1
      broken[#broken + 1] = not exists(path, first, second) and ("%s: %s %s"):format(page, first, second)
        or nil
    end
  end
  assert.same({}, broken)
  assert.is_true(checked > 0)
end

describe("the documents", function()
  it("link only to files and headings that exist", function()
    check_all("%]%(([^):#]*)#?([^):]*)%)", function(page, target, anchor)
      local path = target == "" and page or page:match ".*/" .. target
      return lfs.attributes(path) and (anchor == "" or has_heading(path, anchor))
    end)
  end)

  it("name only paths of the project that exist", function()
    local folders =
      { bench = true, core = true, docs = true, examples = true, lua = true, mk = true, spec = true }
    check_all("`(%l+)/([%w_./-]+)`", function(_, folder, rest)
      return not folders[folder] or lfs.attributes(("%s/%s/%s"):format(paths.root, folder, rest))
    end)
  end)
end)
