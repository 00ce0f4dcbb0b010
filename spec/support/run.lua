-- Runs C tests and spec files side by side, each in its own process and with its own empty database.
-- The last line is "N passed, N failed". A job that crashes, hangs or runs no test counts as a failure.

local argparse = require "argparse"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

-- These test other programs, such as nginx with its own LuaJIT, so it makes no difference which runtime drives them.
local RUN_ONCE = { "^spec/nginx/", "^spec/budget/fleet", "^spec/release/" }

local function parse_arguments()
  local parser = argparse "run"
  parser:argument("files", "C test programs and spec files"):args "+"
  parser:option("--runtimes", "the interpreters for specs", "lua5.4 luajit")
  parser:option("--jobs", "how many to run at once", "2"):convert(tonumber)
  parser:option("--timeout", "seconds for each job", "300"):convert(tonumber)
  parser:option("--filter", "run only the specs whose name matches this Lua pattern")
  parser:flag("--verbose", "show the output of jobs that pass too")
  return parser:parse()
end

local function runs_once(file)
  for _, pattern in ipairs(RUN_ONCE) do
    if file:find(pattern) then
      return true
    end
  end
  return false
end

-- Older sanitizers cannot start under a newer kernel's address randomization. Containers may forbid turning it off.
local function c_test_command(file)
  local env = { CMOCKA_MESSAGE_OUTPUT = "TAP", TSAN_OPTIONS = "halt_on_error=1", CISTERN_BUILD = paths.build }
  if process.run({ "setarch", "-R", "true" }).status == 0 then
    return { "setarch", "-R", file, env = env }
  end
  return { file, env = env }
end

local function list_jobs(options)
  local jobs = {}
  local busted = process.check({ "sh", "-c", "command -v busted" }):match "[^\n]+"
  for _, file in ipairs(options.files) do
    if file:find "%.lua$" then
      for runtime in options.runtimes:gmatch "%S+" do
        local command = process.lua { busted, "--output=TAP", "--verbose", file, runtime = runtime }
        command[#command + 1] = options.filter and "--filter=" .. options.filter
        jobs[#jobs + 1] = { name = ("%s (%s)"):format(file, runtime), command = command }
        if runs_once(file) then
          break
        end
      end
    else
      jobs[#jobs + 1] = { name = file, command = c_test_command(file) }
    end
  end
  return jobs
end

local function start(job, database)
  job.command.env.CISTERN_TEST_URL = database.url
  job.command.merge, job.database = true, database.database
  job.child, job.started = process.spawn(job.command), process.now()
end

-- Reads TAP. `lines` keeps all but the announcements and results of the tests that passed.
local function tally(output)
  local result = { passed = 0, failed = 0, skipped = 0, reasons = {}, lines = {} }
  for line in output:gmatch "[^\n]+" do
    if line:find "^[not ]*ok %d+[ -]*# SKIP" then
      result.skipped = result.skipped + 1
      local reason = line:match "^.*: (.*)$"
      if reason and not result.reasons[reason] then
        result.reasons[reason], result.reasons[#result.reasons + 1] = true, reason
      end
    elseif line:find "^ok %d+" then
      result.passed = result.passed + 1
      if result.lines[#result.lines] and result.lines[#result.lines]:find "^# .* @ %d+: " then
        result.lines[#result.lines] = nil
      end
    elseif line:find "^1%.%.%d+$" then
      result.planned = (result.planned or 0) + tonumber(line:sub(4))
    else
      result.failed = result.failed + (line:find "^not ok %d+" and 1 or 0)
      result.lines[#result.lines + 1] = line
    end
  end
  return result
end

local function judge(job, timed_out, options)
  local result = tally(job.child:output())
  local ran = result.passed + result.failed + result.skipped
  if timed_out then
    result.problem = ("still running after %g s"):format(options.timeout)
  elseif job.child.status ~= 0 and result.failed == 0 then
    result.problem = "ended with status " .. job.child.status
  elseif ran < (result.planned or math.huge) then
    result.problem = ("ended early, with status %d"):format(job.child.status)
  elseif ran == 0 and not options.filter then
    result.problem = "has no tests"
  end
  result.failed = result.failed + (result.problem and 1 or 0)
  return result
end

local function report(job, result, options)
  local verdict = result.failed > 0 and "FAIL" or "ok"
  local skipped = result.skipped > 0 and (", %d skipped"):format(result.skipped) or ""
  local reasons = result.reasons[1] and (" (%s)"):format(table.concat(result.reasons, "; ")) or ""
  local seconds = process.now() - job.started
  print(("%-4s %5.1f s  %s: %d ok%s"):format(verdict, seconds, job.name, result.passed, skipped .. reasons))
  if result.failed > 0 or options.verbose then
    for _, line in ipairs(result.lines) do
      print("     " .. line)
    end
  end
  if result.problem then
    print(("     %s %s"):format(job.name, result.problem))
  end
end

local function run_all(jobs, options)
  local server = postgres.start { settings = { max_connections = 400 } }
  local running, started = {}, 0
  local total = { passed = 0, failed = 0, failed_jobs = {} }
  while started < #jobs or #running > 0 do
    if started < #jobs and #running < options.jobs then
      started = started + 1
      start(jobs[started], server:create_database("test_" .. started))
      running[#running + 1] = jobs[started]
    end
    process.sleep(0.02)
    for index = #running, 1, -1 do
      local job = running[index]
      local timed_out = job.child:running() and process.now() - job.started > options.timeout
      if timed_out or not job.child:running() then
        job.child:stop()
        local result = judge(job, timed_out, options)
        report(job, result, options)
        total.passed, total.failed = total.passed + result.passed, total.failed + result.failed
        total.failed_jobs[#total.failed_jobs + 1] = result.failed > 0 and job.name or nil
        table.remove(running, index)
        -- Only to save disk, so a job that left something in the way is not a reason to stop.
        pcall(server.sql, server, ("drop database %s with (force)"):format(job.database))
      end
    end
  end
  return total
end

io.stdout:setvbuf "line"
local options = parse_arguments()
local total = run_all(list_jobs(options), options)
process.stop_all()
for _, name in ipairs(total.failed_jobs) do
  print("failed: " .. name)
end
print(("%d passed, %d failed"):format(total.passed, total.failed))
os.exit(total.failed == 0 and total.passed > 0)
