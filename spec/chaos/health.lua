-- The servers' own state: their logs as the run goes, and their pools and sessions at its end.

local cjson = require "cjson"
local eventually = require "spec.support.eventually"

local health = {}

local SERIOUS = { error = true, crit = true, alert = true, emerg = true }
local CRASHES = { "exited on signal", "exited with code [1-9]", "ERROR: %a+Sanitizer", "%d: runtime error:" }

--- The audit that a line of nginx's log fails, if any.
function health.audit_of(line)
  for _, pattern in ipairs(CRASHES) do
    if line:find(pattern) then
      return "crash"
    end
  end
  return SERIOUS[line:match "%[(%l+)%]"] and "error in nginx's log" or nil
end

--- Returns a function that audits the lines which the server has logged since its last call.
function health.follow_log(server, tally)
  local log, rest = assert(io.open(server.child.errors_path)), ""
  return function()
    local text = rest .. log:read "*a"
    assert(log:seek() > 0, "nginx's log is empty")
    rest = ""
    for at, line, ending in text:gmatch "()([^\n]+)(\n?)" do
      local audit = health.audit_of(line)
      if ending == "" then
        rest = line
      elseif audit then
        -- A sanitizer's stacks follow its first line.
        tally:problem(audit, nil, line:find "Sanitizer" and text:sub(at, at + 4000) or line)
      end
    end
  end
end

local function assert_whole(world)
  for _, server in ipairs(world.servers) do
    assert(#server:workers() == 2, "an old worker is still running")
    for _, response in pairs(server:from_each_worker "/inspect") do
      local report = cjson.decode(response.body)
      assert(report.clean, "a connection is missing, or not clean")
      assert(next(report.pools), "no pool was inspected")
      for name, stats in pairs(report.pools) do
        assert(stats.busy + stats.waiting == 0, "a connection is held in " .. name)
        assert(
          stats.acquired == stats.released and stats.opened - stats.closed == stats.total,
          "the counts are off in " .. name
        )
      end
    end
  end
  assert(world.database:sessions "state <> 'idle'" == 0, "a session is not idle")
end

--- Checks that every pool comes to rest whole, and stops nginx.
function health.finish(world, tally)
  local whole, why = pcall(eventually, function()
    assert_whole(world)
  end, { timeout = 40 })
  if not whole then
    tally:problem("pool not whole", nil, why)
  end
  for _, server in ipairs(world.servers) do
    if server:stop "QUIT" ~= 0 then
      tally:problem("pool not whole", nil, "nginx did not stop when it was asked to")
    end
  end
  if not pcall(eventually, function()
    return world.database:sessions() == 0
  end) then
    tally:problem("pool not whole", nil, "sessions outlived their servers")
  end
end

return health
