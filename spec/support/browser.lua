-- Headless Chromium, driven over WebDriver.

local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local mime = require "mime"
local process = require "spec.support.process"
local socket = require "socket"

local browser = {}

local Browser = {}
Browser.__index = Browser

local ELEMENT = "element-6066-11e4-a52e-4f735466cecf"

-- The driver speaks only HTTP/1.1, and keeps the connection open.
local function call(port, method, path, body)
  local connection = assert(socket.connect("127.0.0.1", port))
  connection:settimeout(90)
  body = body and cjson.encode(body):gsub('"args":{}', '"args":[]') or ""
  local head = "%s %s HTTP/1.1\r\nHost: 127.0.0.1:%d\r\nContent-Length: %d\r\n\r\n"
  assert(connection:send(head:format(method, path, port, #body) .. body))
  local length
  repeat
    local line = assert(connection:receive "*l")
    length = line:lower():match "^content%-length: *(%d+)" or length
  until line == ""
  local value = cjson.decode((assert(connection:receive(tonumber(length))))).value
  connection:close()
  if type(value) == "table" and value.error then
    error(value.message, 0)
  end
  return value
end

function browser.start()
  local port, home = process.free_port(), process.directory "chromium"
  local driver = process.spawn { "chromedriver", "--port=" .. port, env = { HOME = home, TMPDIR = home } }
  driver:await(function()
    return call(port, "GET", "/status").ready
  end)
  local arguments = {
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    -- Over a pipe, Chromium ends when its driver does.
    "--remote-debugging-pipe",
    "--user-data-dir=" .. home .. "/profile",
    process.server_user and "--no-sandbox",
  }
  local wanted =
    { ["goog:chromeOptions"] = { args = arguments }, ["goog:loggingPrefs"] = { browser = "ALL" } }
  local session = call(port, "POST", "/session", { capabilities = { alwaysMatch = wanted } })
  return setmetatable({ port = port, driver = driver, path = "/session/" .. session.sessionId }, Browser)
end

function Browser:post(path, body)
  return call(self.port, "POST", self.path .. path, body or {})
end

function Browser:open(url)
  self:post("/url", { url = url })
end

--- Runs the body of a JavaScript function, and returns its result.
function Browser:run(script, ...)
  return self:post("/execute/sync", { script = script, args = { ... } })
end

--- The visible text of the first match of a selector.
function Browser:text(selector)
  return self:run(
    "const node = document.querySelector(arguments[0]); return node?.checkVisibility() ? node.innerText : ''",
    selector
  )
end

--- Waits until that text matches a pattern, and returns the match.
function Browser:await(selector, pattern)
  return eventually(function()
    local text = self:text(selector)
    return text:match(pattern), text
  end, { what = pattern .. " in " .. selector })
end

function Browser:element(selector)
  return "/element/" .. self:post("/element", { using = "css selector", value = selector })[ELEMENT]
end

function Browser:click(selector)
  self:post(self:element(selector) .. "/click")
end

browser.ENTER, browser.LEFT = "\238\128\135", "\238\128\146"

function Browser:type(selector, keys)
  self:post(self:element(selector) .. "/value", { text = keys })
end

--- The text of the open dialog.
function Browser:dialog()
  return call(self.port, "GET", self.path .. "/alert/text")
end

function Browser:resize(width, height)
  local size = { width = width, height = height, deviceScaleFactor = 1, mobile = false }
  self:post("/goog/cdp/execute", { cmd = "Emulation.setDeviceMetricsOverride", params = size })
end

function Browser:screenshot(path)
  files.write(path, (mime.unb64(call(self.port, "GET", self.path .. "/screenshot"))))
end

--- What the page's scripts and its security policy have complained of since the last call.
function Browser:problems()
  local found = {}
  for _, entry in ipairs(self:post("/se/log", { type = "browser" })) do
    found[#found + 1] = entry.level == "SEVERE" and entry.source ~= "network" and entry.message or nil
  end
  return found
end

function Browser:stop()
  call(self.port, "DELETE", self.path)
  self.driver:stop()
end

return browser
