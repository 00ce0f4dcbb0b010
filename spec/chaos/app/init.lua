-- The application that the chaos run loads, in nginx and in plain scripts: its pools, and how it answers.
-- Everything in this folder keeps to the API of release 0.1.0, so that it runs on that build too.

local cistern = require "cistern"
local cjson = require "cjson"

local app = {}

--- Far fewer connections than the slow transactions ask for.
app.BUDGET = { name = "chaos", total = 8 }

local POOLS = {
  bank = { limit = 16, pipeline = 4, max_lifetime = 60, on_bad_policy = "fallback" },
  narrow = { min = 1, max = 1, pipeline = 8 },
  fleet = { min = 1, max = 4, budget = app.BUDGET },
}

--- Opens the named pools, and the worker pools. Only "bank" takes the policy.
function app.open(url, names, policy)
  for _, name in ipairs(names) do
    local options = { name = name, url = url, connect_timeout = 2, policy = name == "bank" and policy or nil }
    for option, value in pairs(POOLS[name]) do
      options[option] = value
    end
    assert(cistern.pool(options))
  end
  assert(cistern.workers { name = "tasks", max = 2 })
  assert(cistern.workers { name = "operator", max = 2 })
end

--- The pool as a job's caller sees it. Only the queries of one client share a connection.
function app.view(job)
  return cistern.get(job.pool):with {
    client = job.pool ~= "narrow" and job.client or nil,
    acquire_timeout = job.acquire_timeout or job.deadline,
    deadline = job.deadline,
  }
end

--- A report, from what a call of the API returned.
function app.report(result, message, code, details)
  if result then
    return { ok = true }
  end
  return { code = code, message = message, outcome = details and details.outcome }
end

--- The job of this request. A header outlasts redirects, and subrequests have it too.
function app.job()
  return cjson.decode(ngx.var.http_x_job)
end

function app.answer(report)
  ngx.print(cjson.encode(report), "\n")
end

return app
