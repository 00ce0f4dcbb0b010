-- One job in a process of its own, on Lua 5.4, where calls block: URL JOB

local app = require "spec.chaos.app"
local cistern = require "cistern"
local cjson = require "cjson"
local operator = require "spec.chaos.app.operator"
local work = require "spec.chaos.app.work"

local job = cjson.decode(arg[2])
for name, value in pairs(job) do
  job[name] = type(value) == "number" and math.tointeger(value) or value
end
app.open(arg[1], { job.pool })
print(cjson.encode(operator.watch(job, function()
  return work.perform(app.view(job), job)
end)))
io.stdout:flush()
if job.ending == "close" then
  cistern.get(job.pool):close()
elseif job.ending == "exit" then
  os.exit(0)
end
