-- What the machine is, and how much of it a process uses.
local files = require "spec.support.files"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local machine = {}

local TICKS_A_SECOND = 100 -- the unit of the times in /proc

local function version(program, flag)
  local result =
    process.run { program, flag, merge = true, env = { PATH = os.getenv "PATH" .. ":/usr/sbin" } }
  return result.status == 0 and result.output:match "%d+%.[%d.]+" or "(not installed)"
end

---@return string
function machine.describe()
  return ("Machine: %d cores (%s), %.0f GB, %s; load average %s.\nPostgreSQL %s, nginx %s, Lua %s, LuaJIT %s."):format(
    tonumber(process.check { "nproc" }),
    files.read("/proc/cpuinfo"):match "model name%s*: ([^\n]+)" or "unnamed processor",
    files.read("/proc/meminfo"):match "MemTotal:%s*(%d+)" / 2 ^ 20,
    files.read("/etc/os-release"):match 'PRETTY_NAME="([^"]+)' or "Linux",
    files.read("/proc/loadavg"):match "%S+",
    version(postgres.program "postgres", "--version"),
    version(os.getenv "NGINX" or "nginx", "-v"),
    version("lua5.4", "-v"),
    version("luajit", "-v")
  )
end

---The processor time, in seconds, that these processes and their threads have used.
---@param pids integer[]
---@return number
function machine.cpu(pids)
  local ticks = 0
  for _, pid in ipairs(pids) do
    local user, kernel =
      files.read(("/proc/%d/stat"):format(pid)):match("^.*%)" .. (" %S+"):rep(11) .. " (%d+) (%d+)")
    ticks = ticks + user + kernel
  end
  return ticks / TICKS_A_SECOND
end

---The processor time of a process's first thread, by the scheduler's own count, which is finer than ticks.
---@param pid integer
---@return number seconds
function machine.thread_cpu(pid)
  return files.read(("/proc/%d/schedstat"):format(pid)):match "^%d+" / 1e9
end

---A process's resident memory in bytes: now, and at its highest.
---@param pid integer? this process by default
---@return integer now
---@return integer peak
function machine.memory(pid)
  local status = files.read(("/proc/%s/status"):format(pid or "self"))
  return status:match "VmRSS:%s*(%d+)" * 1024, status:match "VmHWM:%s*(%d+)" * 1024
end

---Whether a program is on the PATH, or in /usr/sbin.
---@param program string
---@return boolean
function machine.has(program)
  return process.run({ "sh", "-c", 'PATH=$PATH:/usr/sbin command -v "$0"', program }).status == 0
end

return machine
