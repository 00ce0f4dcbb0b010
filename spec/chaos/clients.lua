-- The clients. Each sends one job at a time, so a slow machine gets less load and no queue grows without bound.

local cjson = require "cjson"
local cqueues = require "cqueues"
local errno = require "cqueues.errno"
local jobs = require "spec.chaos.jobs"
local new_dice = require "spec.chaos.dice"
local process = require "spec.support.process"
local socket = require "cqueues.socket"

local clients = {}

local TIMEOUT = 70 -- past the deadlines of a holder and its follower

-- The plan, how many clients follow it, and their mean rest between jobs.
local CROWD = {
  { "transfer", 6, 0.1 },
  { "bulk", 5, 0.15 },
  { "shared", 3, 0.15 },
  { "listen", 2, 0.1 },
  { "leave", 3, 0.3 },
  { "slow", 10, 0.5 },
  { "slow_process", 2, 0.5 },
  { "process", 1, 1 },
  { "visit", 1, 1 },
}

local function decode(text)
  local is_json, report = pcall(cjson.decode, text or "")
  return is_json and type(report) == "table" and report or nil
end

--- Sends a job or an order, and hangs up at the first report.
function clients.ask(server, path, job)
  local connection = socket.connect { host = "127.0.0.1", port = server.port }
  connection:setmode("b", "bn")
  connection:onerror(function(_, _, number)
    return number
  end)
  connection:xwrite(("GET %s HTTP/1.0\r\nX-Job: %s\r\n\r\n"):format(path, cjson.encode(job)), TIMEOUT)
  local status, problem = connection:xread("*l", job.drop == "abort" and job.drop_after or TIMEOUT)
  local line, report = status, nil
  while line and not report do
    line = connection:xread("*l", TIMEOUT)
    report = decode(line)
  end
  connection:close()
  if report then
    return report
  elseif job.drop == "abort" and problem == errno.ETIMEDOUT then
    return { dropped = true }
  end
  return { lost = status or problem and errno.strerror(problem) or "the connection was closed" }
end

local function run_script(world, job)
  local child, deadline = world:spawn_script(cjson.encode(job)), process.now() + TIMEOUT
  while child:running() and process.now() < deadline do
    cqueues.sleep(0.02)
  end
  local status, report, errors = child:stop "KILL", decode(child:output()), child:errors()
  os.remove(child.output_path)
  os.remove(child.errors_path)
  if status ~= 0 or errors ~= "" or not report then
    return { crashed = ("a script ended with status %d: %s"):format(status, errors:sub(1, 2000)) }
  end
  return report
end

local function carry_out(world, server, job)
  if job.place == "process" then
    return run_script(world, job)
  end
  local report = clients.ask(server, job.path or "/job", job)
  return report.left and clients.ask(server, "/follow", job) or report
end

--- Starts them in `loop`. They work until `clock.over`, and give `finished` each job with its times and its report.
function clients.start(loop, world, seed, clock, finished)
  local count, last_id = 0, 0
  for _, group in ipairs(CROWD) do
    local plan, size, rest = group[1], group[2], group[3]
    for _ = 1, size do
      count = count + 1
      local name, dice = plan .. "-" .. count, new_dice(seed, count)
      loop:wrap(function()
        while not clock.over do
          local job = jobs.plans[plan](dice, math.max(clock.rests_at - process.now(), 0))
          last_id = last_id + 1
          job.id, job.client, job.began = last_id, name, process.now()
          job.report = carry_out(world, dice:pick(world.servers), job)
          job.ended = process.now()
          finished(job)
          cqueues.sleep(dice:roll(0, 2 * rest))
        end
      end)
    end
  end
end

return clients
