-- Asks servers for their status, and keeps the history of their pools. curl does the HTTP.
local json = require "cistern.output.json"

---@class cistern.top.Server
---@field url string of its status
---@field label string
---@field status? table absent if it did not answer
---@field problem? string
---@field history table<string, table<number, table>> points by pool and second
---@field since? integer the second from which history is still to be fetched

local remote = {}

local STATUS_VERSION = 1
local TIMEOUT = 3
local LONGEST_ANSWER = 32 * 1024 * 1024
local HISTORY = 600

-- The token goes from the environment through a pipe, so that no list of processes shows it.
local CURL = [[{ [ -z "$CISTERN_TOKEN" ] || printf 'X-Cistern-Token: %%s\n' "$CISTERN_TOKEN"; } |
  curl --disable --silent --show-error --globoff --header @- --max-time %d --write-out '\n%%{http_code}' --url %s 2>&1]]

---@param url string of a console
---@return cistern.top.Server?
function remote.at(url)
  local scheme, rest = url:match "^(%a[%w+.-]*)://(.*)$"
  scheme, rest = (scheme or "http"):lower(), rest or url
  local authority, path = rest:match "^([^/?#]+)([^?#]*)"
  if not authority or scheme ~= "http" and scheme ~= "https" or rest:find "[%c ]" then
    return nil
  end
  path = path:gsub("/+$", ""):gsub("/status$", "")
  -- The label leaves out any user and password.
  return {
    url = ("%s://%s%s/status"):format(scheme, authority, path),
    label = authority:match "[^@]*$",
    history = {},
  }
end

local function read_answer(answer)
  local body, code = answer:match "^(.*)\n(%d%d%d)$"
  local failure = answer:match "^curl: %(%d+%) ([^\n]*)" or answer:match "curl: %(%d+%) ([^\n]*)\n+%d+$"
  if #answer > LONGEST_ANSWER then
    return nil, "the answer is too long"
  elseif failure or not body then
    return nil, failure or "curl gave no answer"
  end
  local decoded, status = pcall(json.decode, body)
  status = decoded and type(status) == "table" and status or {}
  if type(status.error) == "string" then
    return nil, status.error
  elseif type(status.pools) ~= "table" then
    return nil, ("status %s, and no status of cistern's: give the address of the console"):format(code)
  elseif status.version ~= STATUS_VERSION then
    return nil, "its status has a version that this command does not know"
  end
  return status
end

local function remember(server)
  local history = {}
  for _, pool in ipairs(server.status.pools) do
    local points = server.history[pool.name] or {}
    for _, point in ipairs(pool.history) do
      for later = 0, math.min(point.seconds or 1, HISTORY) - 1 do
        points[point.time + later] = point
      end
    end
    for second in pairs(points) do
      points[second] = second > server.status.time - HISTORY and points[second] or nil
    end
    history[pool.name] = points
  end
  server.history, server.since = history, math.floor(server.status.time) - 2
end

---All are asked before any is read, so that a silent server costs one timeout in all.
---@param servers cistern.top.Server[]
---@param worker? integer
function remote.fetch(servers, worker)
  local pipes = {}
  for index, server in ipairs(servers) do
    local url = ("%s?runs=1&since=%d%s"):format(
      server.url,
      server.since or 0,
      worker and "&worker=" .. worker or ""
    )
    pipes[index] = assert(io.popen(CURL:format(TIMEOUT, "'" .. url:gsub("'", "'\\''") .. "'")))
  end
  for index, server in ipairs(servers) do
    server.status, server.problem = read_answer(pipes[index]:read(LONGEST_ANSWER + 1) or "")
    pipes[index]:close()
    if server.status then
      remember(server)
    end
  end
end

return remote
