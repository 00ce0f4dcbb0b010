-- Checks that includes and requires point one way. Run it at the top of a checkout; `make lint` does.

-- Each layer, and those above it that it may use. A layer is a folder, or one file without its suffix.
--   *  every later row of its group may use it too
--   @  its files share one private state, and so may use each other. All other files must form no circle.
local LAYERS = [[
core/include *
core/base *
core/options
core/metrics
core/loop
core/pg @
core/workers @      metrics
core/pool @         options metrics
core/engine         options metrics loop pg workers pool
core/listen         loop engine
core/budget/share
core/budget/demand  share
core/budget         options pg engine share demand
core/record         options metrics loop pool engine
core/replicas       options loop pg pool engine
core/cistern        engine budget record replicas
lua/common
lua/sandbox         common
lua/simulator       options metrics pool demand common sandbox
lua/binding *       common
lua/binding/values  common
lua/binding/pools   common
lua/binding/nginx   common
lua/binding/calls   common values nginx
lua/binding/loops   common nginx calls
lua/binding/tasks   common values pools calls
lua/binding/credentials common pools calls
lua/binding/policy  common sandbox tasks

lua/cistern/core *
lua/cistern/base *
lua/cistern/simulator
lua/cistern/output
lua/cistern/html      output
lua/cistern/values
lua/cistern/json      values
lua/cistern/loops
lua/cistern/policy
lua/cistern/check     policy
lua/cistern/trace     output
lua/cistern/recording simulator output
lua/cistern/guard
lua/cistern/query     output values loops
lua/cistern/pool      output values loops policy query
lua/cistern/workers   values loops pool
lua/cistern/fleet     values pool
lua/cistern/monitor   output html values loops policy pool workers fleet
lua/cistern/init      values loops pool workers monitor
lua/cistern/pgmoon    values loops query pool init
lua/cistern/top       output monitor
lua/cistern/simulate  simulator output html policy
lua/cistern/scenario  output trace simulate
lua/cistern/review    output html recording
lua/cistern/fit       output trace recording simulate
lua/cistern/tune      simulator output html init
lua/cistern/cli       simulator output policy check trace guard pool init top simulate scenario tune recording review fit
]]

local INCLUDE_PATH = { "core/include/", "core/", "lua/", "lua/sandbox/include/" }

local reported = {}
local function report(format, ...)
  local problem = format:format(...)
  if not reported[problem] then
    reported[problem] = true
    io.stderr:write(problem, "\n")
  end
end

---@type table<string, table<string, true>> for each layer's path, the set of paths that it may use
local allowed = {}
---@type table<string, boolean>
local is_one_module = {}
for group in (LAYERS .. "\n"):gmatch "(.-\n)\n" do
  local path_of, common = {}, ""
  for path, uses in group:gmatch "(%S+)(.-)\n" do
    local name = path:match "[^/]+$"
    path_of[name] = path
    allowed[path], is_one_module[path] = {}, uses:find "@" ~= nil
    for used in ("%s %s %s"):format(name, common, uses):gmatch "%a+" do
      allowed[path][path_of[used] or error(("%s may use %s, which is not above it"):format(path, used))] =
        true
    end
    common = uses:find "*" and common .. " " .. name or common
  end
end

---A module is a source file together with its header.
local function module_of(file)
  return (file:gsub("%.[%a.]+$", ""))
end

local function layer_of(module)
  while module and not allowed[module] do
    module = module:match "(.*)/"
  end
  return module
end

local files, text_of = {}, {}
for file in io.popen("find core lua/*/ -name '*.[ch]' -o -path 'lua/cistern/*.lua' | sort"):lines() do
  local handle = assert(io.open(file))
  files[#files + 1], text_of[file] = file, handle:read "a"
  handle:close()
end
assert(#files > 0, "there is no source here")

-- Within the core, a public function is reached with no include of the file that has it.
local definer = {}
for _, file in ipairs(files) do
  for name in text_of[file]:gmatch "\n%a[^\n(]-(cistern_[%w_]+)%b() {" do
    definer[name] = file:find "^core/" and file or nil
  end
end

---Calls `note` with each file that `file` uses.
local function each_use(file, note)
  local text = text_of[file]
  for name in text:gmatch '#include "(.-)"' do
    for _, folder in ipairs { file:match ".*/", table.unpack(INCLUDE_PATH) } do
      if text_of[folder .. name] then
        note(folder .. name)
      end
    end
  end
  if file:find "^core/.*%.c$" then
    for name in text:gmatch "(cistern_[%w_]+)%(" do
      note(definer[name] or file)
    end
  end
  for line in text:gmatch "[^\n]+" do
    local before, name = line:match '^(.-)require[ (,]+"(cistern[%w_.]*)"'
    if name and file:find "%.lua$" and not (before:find "%-%-" or before:find "'") then
      local path = "lua/" .. name:gsub("%.", "/")
      note(text_of[path .. "/init.lua"] and path .. "/init.lua" or path .. ".lua")
    end
  end
end

local uses = {}
for _, file in ipairs(files) do
  local module = module_of(file)
  local layer = layer_of(module)
  uses[module] = uses[module] or {}
  if not layer then
    report("%s is in no layer", file)
  end
  each_use(file, function(other)
    local used = module_of(other)
    if layer and not allowed[layer][layer_of(used)] then
      report("%s uses %s, which %s may not", file, other, layer)
    elseif used ~= module and text_of[other] and not is_one_module[layer] then
      table.insert(uses[module], used)
    end
  end)
end

local trail, place, cleared = {}, {}, {}
local function find_circles(module)
  if place[module] then
    report("a circle: %s -> %s", table.concat(trail, " -> ", place[module]), module)
  elseif not cleared[module] then
    trail[#trail + 1] = module
    place[module] = #trail
    for _, used in ipairs(uses[module]) do
      find_circles(used)
    end
    trail[#trail], place[module], cleared[module] = nil, nil, true
  end
end
for _, file in ipairs(files) do
  find_circles(module_of(file))
end

os.exit(next(reported) == nil)
