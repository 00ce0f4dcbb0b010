-- `cistern top`: the console's view in a terminal, over one server or several.
local core = require "cistern.core"
local exit_status = require "cistern.cli.exit_status"
local flags = require "cistern.cli.flags"
local remote = require "cistern.top.remote"
local screen = require "cistern.top.screen"

local top = {}

local PAGE_WIDTH, PAGE_HEIGHT = 120, 60
local QUIT_KEYS = { q = true, ["\3"] = true, ["\4"] = true }

---@param parser table
function top.define(parser)
  local flag = flags.of(parser)
  parser:argument("url", "The address of a server's console, such as http://app1:8080/cistern/."):args "+"
  parser:option("--pool", "Show this pool alone.")
  flag.whole("--worker", "Show the worker with this pid alone.", 0, 2 ^ 31)
  flag.duration("--interval", "The time between two looks.", 0.1, 3600, "from 100ms to 1h"):default "1s"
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

local function print_once(servers, args)
  remote.fetch(servers, args.worker)
  local lines, names = screen.troubles(servers), screen.pools(servers)
  local outcome = args.pool and exit_status.CHECK_FAILED or exit_status.DONE
  for _, name in ipairs(names) do
    outcome = name == args.pool and exit_status.DONE or outcome
  end
  for _, name in ipairs(args.pool and { args.pool } or names) do
    lines[#lines + 1] = lines[1] and { text = "" }
    screen.add_pool(lines, servers, name, PAGE_WIDTH, #lines + PAGE_HEIGHT, true)
  end
  for _, line in ipairs(lines[1] and lines or { { text = "No pool is open." } }) do
    print(screen.render(line, line.style and math.huge or PAGE_WIDTH, false))
  end
  for _, server in ipairs(servers) do
    outcome = server.problem and exit_status.CHECK_FAILED or outcome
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
local function show_until_quit(servers, args)
  local chosen, due = nil, 0
  while true do
    if core.now() >= due then
      due = core.now() + args.interval
      remote.fetch(servers, args.worker)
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
    servers[index] = remote.at(url)
    if not servers[index] then
      return nil, ("address %d is not the http or https URL of a console"):format(index)
    end
  end
  if (os.getenv "CISTERN_TOKEN" or ""):find "[^!-~]" then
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
  local finished, problem = pcall(show_until_quit, servers, args)
  io.stdout:write "\27[?25h\27[?1049l"
  io.stdout:flush()
  os.execute("stty " .. settings)
  if not finished then
    error(problem, 0)
  end
  return exit_status.DONE
end

return top
