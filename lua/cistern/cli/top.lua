-- `cistern top`: the console's view in a terminal, over one server or several. curl does the HTTP.
local cli = require "cistern.cli"
local core = require "cistern.core"
local screen = require "cistern.monitor.screen"
local text = require "cistern.monitor.text"

local top = {}

local STATUS_VERSION = 1
local TIMEOUT = 3
local LONGEST_ANSWER = 32 * 1024 * 1024
local HISTORY = 600
local PAGE_WIDTH, PAGE_HEIGHT = 120, 60
local QUIT_KEYS = { q = true, ["\3"] = true, ["\4"] = true }

-- The token goes from the environment through a pipe, so that no list of processes shows it.
local CURL = [[{ [ -z "$CISTERN_TOKEN" ] || printf 'X-Cistern-Token: %%s\n' "$CISTERN_TOKEN"; } |
  curl --disable --silent --show-error --globoff --header @- --max-time %d --write-out '\n%%{http_code}' --url %s 2>&1]]

---@param parser table
function top.define(parser)
  parser:argument("url", "The address of a server's console, such as http://app1:8080/cistern/."):args "+"
  parser:option("--pool", "Show this pool alone.")
  parser
    :option("--worker", "Show the worker with this pid alone.")
    :convert(cli.number("--worker", 0, 2 ^ 31, true))
  parser:option("--interval", "The time between two looks.", "1s"):convert(cli.duration "--interval")
  parser:flag("--once", "Print one page and end, as happens when there is no terminal.")
  parser:epilog "Statement text and addresses need the server's token in CISTERN_TOKEN. Keys: p for the next pool, q to quit."
end

local function output_of(command)
  local pipe = assert(io.popen(command))
  local output = pipe:read "*a"
  pipe:close()
  return output
end

local function succeeds(command)
  local result = os.execute(command)
  return result == true or result == 0
end

local function read_url(url)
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
  local decoded, status = pcall(text.decode, body)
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
      points[point.time] = point
    end
    for second in pairs(points) do
      points[second] = second > server.status.time - HISTORY and points[second] or nil
    end
    history[pool.name] = points
  end
  server.history, server.since = history, math.floor(server.status.time) - 2
end

-- All are asked before any is read, so that a silent server costs one timeout in all.
local function look(servers, worker)
  local pipes = {}
  for index, server in ipairs(servers) do
    local url = ("%s?since=%d%s"):format(server.url, server.since or 0, worker and "&worker=" .. worker or "")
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

local function print_once(servers, args)
  look(servers, args.worker)
  local lines, names = screen.troubles(servers), screen.pools(servers)
  local outcome = args.pool and cli.CHECK_FAILED or cli.DONE
  for _, name in ipairs(names) do
    outcome = name == args.pool and cli.DONE or outcome
  end
  for _, name in ipairs(args.pool and { args.pool } or names) do
    lines[#lines + 1] = lines[1] and { text = "" }
    screen.add_pool(lines, servers, name, PAGE_WIDTH, #lines + PAGE_HEIGHT)
  end
  for _, line in ipairs(lines[1] and lines or { { text = "No pool is open." } }) do
    print(screen.render(line, line.style and math.huge or PAGE_WIDTH, false))
  end
  for _, server in ipairs(servers) do
    outcome = server.problem and cli.CHECK_FAILED or outcome
  end
  return outcome
end

local function draw(servers, names, chosen)
  local rows, columns = output_of("stty size"):match "([1-9]%d*) ([1-9]%d*)"
  local height, width = tonumber(rows) or 24, tonumber(columns) or 80
  local has_others = #names > 1 or names[1] and names[1] ~= chosen
  local keys = (has_others and ("p: next of %d pools   "):format(#names) or "") .. "q: quit"
  local lines = screen.troubles(servers)
  table.insert(
    lines,
    1,
    { text = ("cistern top   %s   %s"):format(os.date "%H:%M:%S", keys), style = "faint" }
  )
  if chosen then
    screen.add_pool(lines, servers, chosen, width, height)
  end
  local rendered, colored = {}, (os.getenv "NO_COLOR" or "") == ""
  for index = 1, math.min(#lines, height) do
    rendered[index] = "\27[2K" .. screen.render(lines[index], width, colored)
  end
  io.stdout:write("\27[H", table.concat(rendered, "\n"), #rendered < height and "\n\27[J" or "")
  io.stdout:flush()
end

local function pool_after(names, chosen)
  for _, name in ipairs(names) do
    if name > chosen then
      return name
    end
  end
  return names[1] or chosen
end

-- The choice is kept by name, since the list of pools can change.
local function watch(servers, args)
  local chosen, due = nil, 0
  while true do
    if core.now() >= due then
      due = core.now() + args.interval
      look(servers, args.worker)
    end
    local names = args.pool and { args.pool } or screen.pools(servers)
    chosen = chosen or names[1]
    draw(servers, names, chosen)
    local key
    repeat
      key = io.stdin:read(1)
    until key or core.now() >= due
    if QUIT_KEYS[key] or not succeeds "test -t 0" then
      return
    end
    chosen = key == "p" and chosen and pool_after(names, chosen) or chosen
  end
end

---@param args table
---@return integer? status
---@return string? message
function top.run(args)
  local servers = {}
  for index, url in ipairs(args.url) do
    servers[index] = read_url(url)
    if not servers[index] then
      return nil, ("address %d is not the http or https URL of a console"):format(index)
    end
  end
  if not (args.interval >= 0.1 and args.interval <= 3600) then
    return nil, "--interval must be from 100ms to 1h"
  elseif (os.getenv "CISTERN_TOKEN" or ""):find "[^!-~]" then
    return nil, "CISTERN_TOKEN must be ASCII, with no space"
  elseif not succeeds "command -v curl >/dev/null" then
    return nil, "it needs curl, which is not on PATH"
  elseif args.once or not succeeds "test -t 0 && test -t 1" then
    return print_once(servers, args)
  end

  -- A read returns after 0.2 s with no key. Ctrl-C arrives as a key, so the terminal is always put back.
  local settings = output_of "stty -g"
  os.execute "stty -icanon -echo -isig min 0 time 2"
  io.stdout:write "\27[?1049h\27[?25l"
  local finished, problem = pcall(watch, servers, args)
  io.stdout:write "\27[?25h\27[?1049l"
  io.stdout:flush()
  os.execute("stty " .. settings)
  if not finished then
    error(problem, 0)
  end
  return cli.DONE
end

return top
