-- The memory, descriptors and threads of a server's workers over a long run, where a leak would show.

local clients = require "spec.chaos.clients"
local cqueues = require "cqueues"
local files = require "spec.support.files"
local lfs = require "lfs"
local process = require "spec.support.process"

local levels = {}

local EVERY = 5 -- minutes
-- Sizes are in kB. Resident memory creeps up while what is in use stays level, and a sanitizer keeps all that is freed.
local SLACK = { heap = 1536, lua = 256, descriptors = 16, threads = 8 }
SLACK.memory = not os.getenv "LD_PRELOAD" and 16384 or nil

-- Leaves out the sockets to HTTP clients: they come and go, and a leak could hide among them.
local function count_descriptors(pid, port)
  local targets, directory = {}, "/proc/" .. pid .. "/fd/"
  for entry in lfs.dir(directory) do
    targets[#targets + 1] = tonumber(entry) and lfs.symlinkattributes(directory .. entry, "target") or nil
  end
  local count, sockets = 0, {}
  local row = ("%%d+: %%x+:%04X %s +(%%d+)"):format(port, ("%S+"):rep(7, " +"))
  for inode in files.read("/proc/net/tcp"):gmatch(row) do
    sockets["socket:[" .. inode .. "]"] = true
  end
  for _, target in ipairs(targets) do
    count = count + (sockets[target] and 0 or 1)
  end
  return count
end

local function look(server)
  local now, reports = { memory = 0, heap = 0, lua = 0, descriptors = 0, threads = 0 }, {}
  for _ = 1, 8 do
    local report = clients.ask(server, "/collect", {})
    reports[report.worker or 0] = report
  end
  for _, pid in ipairs(server:workers()) do
    if not reports[pid] then
      return {}
    end
    now.heap, now.lua = now.heap + math.floor(reports[pid].heap), now.lua + math.floor(reports[pid].lua)
    local status = files.read("/proc/" .. pid .. "/status")
    now.memory = now.memory + status:match "RssAnon:%s*(%d+)"
    now.threads = now.threads + status:match "Threads:%s*(%d+)"
    now.descriptors = now.descriptors + count_descriptors(pid, server.port)
  end
  return now
end

--- The level in every fifth minute: the least of a look each second, since faults keep raising them for a moment.
function levels.follow(server, seconds)
  local started, found = process.now(), {}
  for minute = EVERY, math.floor(seconds / 60), EVERY do
    local least, ends = {}, started + minute * 60
    cqueues.sleep(ends - 60 - process.now())
    repeat
      for name, value in pairs(look(server)) do
        least[name] = math.min(least[name] or value, value)
      end
      cqueues.sleep(1)
    until process.now() > ends - 1
    assert(least.memory, "no look reached every worker")
    least.minute = minute
    found[#found + 1] = least
  end
  return found
end

--- Reports each figure whose last level is well above its first.
function levels.audit(found, tally)
  local first, last = found[1], found[#found]
  for name, slack in pairs(first and SLACK or {}) do
    if last[name] > first[name] + slack then
      tally:problem("leak", nil, ("%s rose from %d to %d"):format(name, first[name], last[name]))
    end
  end
end

return levels
