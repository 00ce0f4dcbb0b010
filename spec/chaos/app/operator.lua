-- What an operator does to a running process.

local app = require "spec.chaos.app"
local cistern = require "cistern"

local operator = {}

--- A task: from another thread, its kill can land between any two instructions of the job.
function operator.kill_soon(pool, client, delay)
  cistern.sleep(delay)
  for _ = 1, 20 do
    if pool:kill { client = client } > 0 then
      return true
    end
    cistern.sleep(0.001)
  end
  return false
end

--- Returns the report of `run()`. If the job asks for it, its connection is killed meanwhile.
function operator.watch(job, run)
  if not job.kill_after then
    return run()
  end
  local workers, pool = cistern.workers.get "operator", cistern.get(job.pool)
  local kill =
    assert(workers:submit("spec.chaos.app.operator", "kill_soon", pool, job.client, job.kill_after))
  local report = run()
  report.killed = kill:wait()
  return report
end

--- Kills up to two of the clients that hold a connection, and names them.
function operator.kill()
  local pool, killed, left = cistern.get(app.job().pool), {}, 2
  for _ = 1, 50 do
    for _, connection in ipairs(pool:connections()) do
      local client = connection.client
      if left > 0 and client and client ~= "" and pool:kill { client = client } > 0 then
        killed[client], left = true, left - 1
      end
    end
    if left < 2 then
      break
    end
    ngx.sleep(0.01)
  end
  app.answer { ok = left < 2, clients = killed }
end

function operator.resize()
  app.answer(app.report(cistern.get("bank"):override { min = 1, max = app.job().max, duration = 2 }))
end

local back_at = 0

--- Leaves the budget, and joins it again later.
function operator.leave()
  local pool, seconds = cistern.get "fleet", app.job().seconds
  assert(pool:configure { budget = false })
  back_at = cistern.now() + seconds - 0.1
  ngx.timer.at(seconds, function(exiting)
    if not exiting and cistern.now() > back_at then
      assert(pool:configure { budget = app.BUDGET })
    end
  end)
  app.answer { ok = true }
end

--- Each pool's figures, and whether every connection that the bank may have can be leased and is clean.
function operator.inspect()
  local pool, held, report = cistern.get "bank", {}, { clean = true, pools = {} }
  for _, name in ipairs { "bank", "narrow", "fleet" } do
    report.pools[name] = cistern.get(name):stats()
  end
  assert(pool:override { min = 1, max = 4, duration = 5 })
  for i = 1, 4 do
    held[i] = pool:acquire()
    report.clean = report.clean and held[i] and held[i]:state() == "idle" and held[i]:query "select 1" ~= nil
  end
  for _, conn in pairs(held) do
    conn:release()
  end
  app.answer(report)
end

local libc

--- Gives free memory back to the system, and tells the kB that are in use. It needs glibc.
function operator.collect()
  if not libc then
    local ffi = require "ffi"
    ffi.cdef [[struct mallinfo2 { size_t before[4], mapped, between[2], used, after[2]; } mallinfo2(void);
      int malloc_trim(size_t);]]
    libc = ffi.C
  end
  require("jit").flush() -- traces pile up for many minutes, and count as Lua's memory
  collectgarbage()
  collectgarbage()
  libc.malloc_trim(0)
  local heap = libc.mallinfo2()
  app.answer {
    worker = ngx.worker.pid(),
    heap = tonumber(heap.used + heap.mapped) / 1024,
    lua = collectgarbage "count",
  }
end

return operator
