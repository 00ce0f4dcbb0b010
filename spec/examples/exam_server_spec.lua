local files = require "spec.support.files"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local socket = require "socket"

local SERVER, LOAD = paths.build .. "/examples/exam-server", paths.build .. "/examples/exam-load"

describe("the exam server", function()
  local database, server, port

  setup(function()
    database = postgres.shared()
    database:sql(files.read(paths.root .. "/examples/exam-server/schema.sql"))
  end)

  local function start(mode)
    database:sql "truncate answers"
    port = process.free_port()
    server = process.spawn { SERVER, mode, port, database.url }
    server:await(function()
      return server:output():find "listening"
    end)
  end

  local function ask(line)
    local connection = assert(socket.connect("127.0.0.1", port))
    connection:settimeout(20)
    assert(connection:send(line .. "\r\n"))
    local reply = assert(connection:receive "*a")
    connection:close()
    return reply
  end

  for _, mode in ipairs { "thread", "fixed", "cached" } do
    it("holds an exam in the mode " .. mode, function()
      start(mode)
      assert.matches("^count=80 .* wrong=0 mean=", process.check { LOAD, port, 40, 2 })
      assert.equal(40, database:number "select count(*) from answers")
      assert.equal(0, server:stop())
    end)
  end

  it("tells a candidate what is wrong with a request", function()
    start "fixed"
    assert.equal("ERROR wrong candidate or password\n", ask "LOGIN 7 secret-8")
    assert.equal("ERROR malformed request\n", ask "PAPER 7")
    assert.matches("^ERROR expected LOGIN", ask "LOGIN 7")
    assert.matches("^ERROR expected LOGIN", ask "HELLO")
    local token = ask("LOGIN 7 secret-7"):match "^OK 36\n(.*)"
    assert.equal("OK 8\nreceived", ask("ANSWERS " .. token .. " it's b, c"))
    assert.matches("already handed in", ask("ANSWERS " .. token .. " second thoughts"))
    assert.equal("it's b, c", database:value "select body from answers")
    assert.equal(1, process.run({ LOAD, port, 7, 1 }).status)
    assert.equal(0, server:stop())
  end)

  it("explains its usage", function()
    for _, command in ipairs { { SERVER, "pooled", 80, "" }, { LOAD, 80, 5000, 1 } } do
      local result = process.run(command)
      assert.equal(2, result.status)
      assert.matches("^usage: ", result.errors)
    end
  end)
end)
