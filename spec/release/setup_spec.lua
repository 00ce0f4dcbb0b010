-- scripts/setup, on a made-up machine: PATH holds only a few tools and stand-ins for apt and sudo.

local files = require "spec.support.files"
local lfs = require "lfs"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local APT_GET = [[
echo "apt-get $*" >> "$BIN/calls"
case "$*" in install*wrk) ln -s "$BIN/env" "$BIN/wrk" ;; esac]]

describe("setting up", function()
  local bin

  local function add_program(name, script)
    process.check { "chmod", "+x", files.write(bin .. "/" .. name, "#!/bin/sh\n" .. script .. "\n") }
  end

  local function set_up(set, env)
    env = env or { INSTALL_PACKAGES = false }
    env.PATH, env.BIN = bin, bin
    local result = process.run { paths.root .. "/scripts/setup", set, env = env }
    result.calls = files.read(bin .. "/calls")
    return result
  end

  -- The benchmarks lack wrk here, and nothing else.
  before_each(function()
    bin = process.directory "bin"
    for tool in ("cat cut echo env grep ln sed xargs"):gmatch "%S+" do
      assert(lfs.link("/usr/bin/" .. tool, bin .. "/" .. tool, true))
    end
    for tool in ("lua5.4 luajit pgbouncer"):gmatch "%S+" do
      add_program(tool, "true")
    end
    files.write(bin .. "/calls", "")
    add_program("id", "echo 1000")
    add_program("apt-get", APT_GET)
    add_program("apt-cache", "echo '  Candidate: 1.0'")
    add_program("sudo", [[printf 'sudo ' >> "$BIN/calls"; exec "$@"]])
  end)

  it("names what is missing and installs that alone, through sudo", function()
    local result = set_up "bench"
    assert.equal(0, result.status)
    assert.equal("Installing missing packages: wrk\n", result.errors)
    assert.matches("^sudo apt%-get update.*\nsudo apt%-get install .*=120 wrk\n$", result.calls)
  end)

  it("needs no sudo as root", function()
    add_program("id", "echo 0")
    local result = set_up "bench"
    assert.equal(0, result.status)
    assert.matches("^apt%-get update.*\napt%-get install", result.calls)
  end)

  it("does nothing when nothing is missing", function()
    assert.same({ status = 0, output = "", errors = "", calls = "" }, set_up "demo")
  end)

  for _, tool in ipairs { "apt-get", "sudo" } do
    it("lists what is missing where there is no " .. tool, function()
      os.remove(bin .. "/" .. tool)
      local result = set_up "bench"
      assert.same({ 1, "" }, { result.status, result.calls })
      assert.matches("\n  wrk\n$", result.errors)
    end)
  end

  it("installs nothing when told not to", function()
    local result = set_up("bench", { INSTALL_PACKAGES = "no" })
    assert.same({ 1, "" }, { result.status, result.calls })
  end)

  it("fails if a package is still missing afterwards", function()
    add_program("apt-get", "true")
    local result = set_up "bench"
    assert.equal(1, result.status)
    assert.matches("still missing.*wrk", result.errors)
  end)
end)
