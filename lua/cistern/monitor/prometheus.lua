-- The figures in Prometheus's text format.
local agent = require "cistern.monitor.agent"
local core = require "cistern.core"
local status = require "cistern.monitor.status"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"

-- Of the core's buckets, every doubling from 65 microseconds to 69 seconds is exported.
local FIRST_BUCKET, LAST_BUCKET, BUCKET_STEP = 25, 105, 4

local function up(pool)
  return not pool.down
end

local function states(pool)
  return { idle = pool.idle, busy = pool.busy, connecting = pool.connecting, closing = pool.closing }
end

local function part(group, field)
  return function(pool)
    return pool[group] and pool[group][field]
  end
end

local function policy_failing(pool)
  return pool.policy and pool.policy.error ~= nil
end

-- A metric is { name, field or function, help, the label of a table's keys }. A name that ends in _total is a
-- counter's, and one that ends in _duration_seconds a histogram's.
local POOL = {
  { "connections", states, "Connections, by state.", "state" },
  { "min_connections", "min", "The size that the pool keeps open." },
  { "max_connections", "max", "The size that the pool may grow to at present." },
  { "limit_connections", "limit", "The size that no policy or override passes." },
  { "waiting_callers", "waiting", "Callers in the queue." },
  { "max_waiting_callers", "max_waiting", "The length of the queue at which callers are refused." },
  { "oldest_wait_seconds", "oldest_wait", "How long the first caller in the queue has waited." },
  { "left_behind_backends", "left_behind", "Backends that may have outlived their connection." },
  { "leaked_connections", "leaked", "Leases that were reported as leaks, and still lie unused." },
  { "database_up", up, "Whether every process can reach the database." },
  { "paused", "paused", "Whether the pool is paused in any process." },
  { "override_remaining_seconds", "override_left", "The time until an operator's override ends." },
  { "policy_failing", policy_failing, "Whether the policy is failing in any process." },
  { "budget_connections", part("fleet", "budget"), "The total of the budget." },
  { "budget_share_connections", part("fleet", "share"), "This server's share of the budget." },
  { "budget_members", part("fleet", "members"), "Processes that share the budget." },
  { "arrivals_total", "arrivals", "Callers that asked for a connection." },
  { "acquired_total", "acquired", "Callers that got a connection." },
  { "released_total", "released", "Callers that gave a connection back." },
  { "timeouts_total", "timeouts", "Callers whose wait ran out." },
  { "rejected_total", "rejected", "Callers that were refused." },
  { "queries_total", "queries", "Statements that were run." },
  { "query_errors_total", "errors", "Statements that failed." },
  { "query_timeouts_total", "query_timeouts", "Statements that ran out of time." },
  { "pipelined_queries_total", "shared", "Statements that shared a connection." },
  { "cancels_total", "cancels", "Cancel requests that were sent." },
  { "resets_total", "resets", "Sessions that were reset." },
  { "connections_opened_total", "opened", "Connections that were opened." },
  { "connections_closed_total", "closed_by", "Connections that were closed, by reason.", "reason" },
  { "connect_errors_total", "connect_errors", "Connects that failed." },
  { "connection_busy_seconds_total", "busy_seconds", "The time that connections were busy." },
  { "connection_open_seconds_total", "open_seconds", "The time that connections were open." },
  { "leaks_total", "leaks", "Leases that were forgotten or left unused." },
  { "resizes_total", "resizes", "Changes of min or max." },
  { "policy_errors_total", "policy_errors", "Failures of the policy." },
  { "statement_cache_hits_total", "cache_hits", "Statements that were found prepared." },
  { "statement_cache_misses_total", "cache_misses", "Statements that were not found prepared." },
  { "statement_cache_evictions_total", "cache_evictions", "Prepared statements that made room for others." },
  { "events_dropped_total", "events_dropped", "Events that found their queue full." },
  { "hook_errors_total", "hook_errors", "Hooks that raised an error." },
  { "wait_duration_seconds", "wait", "The time that callers waited for a connection." },
  { "hold_duration_seconds", "hold", "The time that callers held a connection." },
  { "query_duration_seconds", "query", "The time that statements took." },
  { "connect_duration_seconds", "connect", "The time that connects took." },
}

local CLIENT = {
  { "client_busy_connections", "busy", "Connections that the client holds." },
  { "client_waiting_callers", "waiting", "The client's callers in the queue." },
  { "client_acquired_total", "acquired", "The client's callers that got a connection." },
  { "client_timeouts_total", "timeouts", "The client's callers whose wait ran out." },
  { "client_rejected_total", "rejected", "The client's callers that were refused." },
  { "client_violations_total", "violations", "Times that the client broke its rule." },
  { "client_wait_seconds_total", "wait_seconds", "The time that the client waited." },
  { "client_hold_seconds_total", "hold_seconds", "The time that the client held connections." },
}

local function threads(workers)
  return { active = workers.active, idle = workers.idle }
end

local function endings(workers)
  return { completed = workers.completed, failed = workers.failed, cancelled = workers.cancelled }
end

local WORKERS = {
  { "workers_threads", threads, "Threads, by state.", "state" },
  { "workers_min_threads", "min", "The threads that are kept." },
  { "workers_max_threads", "max", "The threads that may run at present." },
  { "workers_limit_threads", "limit", "The threads that no policy passes." },
  { "workers_queued_tasks", "queued", "Tasks that wait for a thread." },
  { "workers_max_queued_tasks", "queue", "The room in the queue." },
  { "workers_scheduled_tasks", "scheduled", "Tasks that wait for their time." },
  { "workers_oldest_wait_seconds", "oldest_wait", "How long the first task in the queue has waited." },
  { "workers_submitted_total", "submitted", "Tasks that were accepted." },
  { "workers_rejected_total", "rejected", "Tasks that were refused." },
  { "workers_finished_total", endings, "Tasks that have ended, by outcome.", "outcome" },
  { "workers_caller_ran_total", "caller_ran", "Tasks that their caller ran, because the queue was full." },
  { "workers_threads_started_total", "threads_started", "Threads that were started." },
  { "workers_thread_errors_total", "thread_errors", "Threads that could not start." },
  { "workers_events_dropped_total", "events_dropped", "Events that found their queue full." },
  { "workers_wait_seconds_total", "wait_seconds", "The time that tasks waited." },
  { "workers_run_seconds_total", "run_seconds", "The time that tasks ran." },
}

local SERVER = {
  { "ready", "ready", "Whether every worker has warmed up once." },
  { "processes", "processes", "Processes whose figures are added up, by state.", "state" },
}

local ESCAPES = { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }

local function with_label(labels, name, value)
  return ('%s%s%s="%s"'):format(labels, labels == "" and "" or ",", name, (value:gsub('[\\"\n]', ESCAPES)))
end

local function add_sample(lines, name, labels, value)
  value = value == true and 1 or value or 0
  local format = labels == "" and "cistern_%s%s %.15g" or "cistern_%s{%s} %.15g"
  lines[#lines + 1] = format:format(name, labels, totals.round(value))
end

local function add_histogram(lines, name, labels, histogram)
  local count = 0
  for index = 1, LAST_BUCKET do
    count = count + (histogram.buckets[index] or 0)
    if index >= FIRST_BUCKET and (index - FIRST_BUCKET) % BUCKET_STEP == 0 then
      add_sample(lines, name .. "_bucket", ('%s,le="%.12g"'):format(labels, core.bucket_bounds[index]), count)
    end
  end
  add_sample(lines, name .. "_bucket", labels .. ',le="+Inf"', histogram.count)
  add_sample(lines, name .. "_sum", labels, histogram.sum)
  add_sample(lines, name .. "_count", labels, histogram.count)
end

-- A subject is { labels, figures }.
local function add_metric(lines, metric, subjects)
  local name, source, help, label = metric[1], metric[2], metric[3], metric[4]
  local kind = name:find "_total$" and "counter" or name:find "_duration_seconds$" and "histogram" or "gauge"
  ---@type string?
  local head = ("# HELP cistern_%s %s\n# TYPE cistern_%s %s"):format(name, help, name, kind)
  for _, subject in ipairs(subjects) do
    local labels, figures = subject[1], subject[2]
    local value = figures[source]
    if type(source) == "function" then
      value = source(figures)
    end
    if value ~= nil then
      lines[#lines + 1], head = head, nil
      if kind == "histogram" then
        add_histogram(lines, name, labels, value)
      elseif label then
        for _, key in ipairs(tables.keys(value)) do
          add_sample(lines, name, with_label(labels, label, key), value[key])
        end
      else
        add_sample(lines, name, labels, value)
      end
    end
  end
end

local function add_subjects(subjects, labels, label, by_name)
  for _, name in ipairs(tables.keys(by_name)) do
    subjects[#subjects + 1] = { with_label(labels, label, name), by_name[name] }
  end
  return subjects
end

local function server_figures(snapshots)
  local processes, warm, count = { running = 0, draining = 0, stalled = 0 }, agent.warmed()
  for _, snapshot in ipairs(snapshots) do
    processes[snapshot.state] = processes[snapshot.state] and processes[snapshot.state] + 1
  end
  return { ready = warm == count, processes = processes }
end

---@param view cistern.MonitorView
---@return string? text
---@return string? problem
return function(view)
  local snapshots, problem = status.choose(agent.gather(), view.worker)
  if not snapshots then
    return nil, problem
  end
  local pools, clients = add_subjects({}, "", "pool", totals.of(snapshots, "pools")), {}
  for _, pool in ipairs(pools) do
    add_subjects(clients, pool[1], "client", status.clients(pool[2], view.reveal))
  end
  local lines = {}
  for _, group in ipairs {
    { SERVER, { { "", server_figures(snapshots) } } },
    { POOL, pools },
    { CLIENT, clients },
    { WORKERS, add_subjects({}, "", "workers", totals.of(snapshots, "worker_pools")) },
  } do
    for _, metric in ipairs(group[1]) do
      add_metric(lines, metric, group[2])
    end
  end
  return table.concat(lines, "\n") .. "\n"
end
