-- The figures that monitoring knows. A row here takes a field of `stats` into each process's snapshot, into the
-- totals and the status document, and to Prometheus. The `unexported` fields stop short of Prometheus.
local tables = require "cistern.base.tables"

local metrics = {}

---@class cistern.Metric
---@field [1] string its name after "cistern_". A counter's ends in _total, and a histogram's in _duration_seconds
---@field [2] string|string[]|fun(totals: table): any its field; one for each value of its label; or how it is derived
---@field [3] string its help
---@field [4] string? its label

local function up(pool)
  return not pool.down
end

local function part(group, field)
  return function(pool)
    return pool[group] and pool[group][field]
  end
end

local function policy_failing(pool)
  return pool.policy and pool.policy.error ~= nil
end

local function replica_serving(pool)
  return pool.replica and not (pool.replica.state or pool.down or pool.paused)
end

metrics.POOL = {
  { "connections", { "idle", "busy", "connecting", "closing" }, "Connections, by state.", "state" },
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
  { "policy_info", part("policies", "hashes"), "1 for the hash of each script that a process runs.", "hash" },
  {
    "policy_loaded_timestamp_seconds",
    part("policy", "loaded_at"),
    "When a process last loaded the script.",
  },
  {
    "policy_window_open",
    part("policies", "windows"),
    "1 for the calendar window that is followed.",
    "window",
  },
  { "budget_connections", part("fleet", "budget"), "The total of the budget." },
  { "budget_share_connections", part("fleet", "share"), "This server's share of the budget." },
  { "budget_members", part("fleet", "members"), "Processes that share the budget." },
  { "replica_serving", replica_serving, "Whether every process sends reads to the replica." },
  { "replica_lag_seconds", part("replica", "lag"), "How far the replica is behind the primary." },
  {
    "replica_resent_total",
    "resent",
    "Calls that the replica lost or could not take, which went elsewhere.",
  },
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
  { "credentials_fetches_total", "credentials_fetches", "Calls of the credentials function." },
  {
    "credentials_errors_total",
    "credentials_errors",
    "Fetches of credentials that failed or took too long.",
  },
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
  unexported = {
    gauge = { "total", "down", "last_error", "asked_max", "reserved", "record_error", "credentials_error" },
    counter = { "closed" },
  },
}

metrics.CLIENT = {
  { "client_busy_connections", "busy", "Connections that the client holds." },
  { "client_waiting_callers", "waiting", "The client's callers in the queue." },
  { "client_acquired_total", "acquired", "The client's callers that got a connection." },
  { "client_timeouts_total", "timeouts", "The client's callers whose wait ran out." },
  { "client_rejected_total", "rejected", "The client's callers that were refused." },
  { "client_violations_total", "violations", "Times that the client broke its rule." },
  { "client_wait_seconds_total", "wait_seconds", "The time that the client waited." },
  { "client_hold_seconds_total", "hold_seconds", "The time that the client held connections." },
}

metrics.KIND = {
  { "kind_busy_connections", "busy", "Connections that the kind holds." },
  { "kind_waiting_callers", "waiting", "The kind's callers in the queue." },
  { "kind_arrivals_total", "arrivals", "The kind's callers that asked for a connection." },
  { "kind_acquired_total", "acquired", "The kind's callers that got a connection." },
  { "kind_released_total", "released", "The kind's callers that gave a connection back." },
  { "kind_timeouts_total", "timeouts", "The kind's callers whose wait ran out." },
  { "kind_rejected_total", "rejected", "The kind's callers that were refused." },
  {
    "kind_hold_seconds_total",
    "hold_seconds",
    "The time that the kind held the connections that it gave back.",
  },
  { "kind_busy_seconds_total", "busy_seconds", "The time that the kind has held connections." },
  { "kind_wait_duration_seconds", "wait", "The time that the kind's callers waited for a connection." },
}

metrics.WORKERS = {
  { "workers_threads", { "active", "idle" }, "Threads, by state.", "state" },
  { "workers_min_threads", "min", "The threads that are kept." },
  { "workers_max_threads", "max", "The threads that may run at present." },
  { "workers_limit_threads", "limit", "The threads that no policy passes." },
  { "workers_queued_tasks", "queued", "Tasks that wait for a thread." },
  { "workers_max_queued_tasks", "queue", "The room in the queue." },
  { "workers_scheduled_tasks", "scheduled", "Tasks that wait for their time." },
  { "workers_oldest_wait_seconds", "oldest_wait", "How long the first task in the queue has waited." },
  { "workers_submitted_total", "submitted", "Tasks that were accepted." },
  { "workers_rejected_total", "rejected", "Tasks that were refused." },
  {
    "workers_finished_total",
    { "completed", "failed", "cancelled" },
    "Tasks that have ended, by outcome.",
    "outcome",
  },
  { "workers_caller_ran_total", "caller_ran", "Tasks that their caller ran, because the queue was full." },
  { "workers_threads_started_total", "threads_started", "Threads that were started." },
  { "workers_thread_errors_total", "thread_errors", "Threads that could not start." },
  { "workers_events_dropped_total", "events_dropped", "Events that found their queue full." },
  { "workers_wait_seconds_total", "wait_seconds", "The time that tasks waited." },
  { "workers_run_seconds_total", "run_seconds", "The time that tasks ran." },
  unexported = { gauge = { "threads" }, counter = { "replaced" } },
}

metrics.SERVER = {
  { "ready", "ready", "Whether every worker has warmed up once." },
  { "processes", "processes", "Processes whose figures are added up, by state.", "state" },
}

---The fields whose total over processes is the largest, and not the sum.
metrics.LARGEST = {
  lag = true,
  oldest_wait = true,
  override_left = true,
  slowest = true,
  members = true,
  budget = true,
  loaded_at = true,
}

---What the plots show of a pool's last second, and the counter that each is the rate of.
metrics.RATES = {
  arrival_rate = "arrivals",
  throughput = "released",
  query_rate = "queries",
  timeout_rate = "timeouts",
  rejection_rate = "rejected",
  error_rate = "errors",
  busy = "busy_seconds",
}

---@param metric cistern.Metric
---@return "counter"|"histogram"|"gauge"
function metrics.kind(metric)
  return metric[1]:find "_total$" and "counter"
    or metric[1]:find "_duration_seconds$" and "histogram"
    or "gauge"
end

---The fields of `stats` that a group's metrics of one kind read.
---@param group table such as metrics.POOL
---@param kind "counter"|"histogram"|"gauge"
---@return string[]
function metrics.fields(group, kind)
  local fields = tables.copy(group.unexported and group.unexported[kind] or {})
  for _, metric in ipairs(group) do
    local named = type(metric[2]) == "table" and metric[2] or { metric[2] }
    for _, field in ipairs(named) do
      fields[#fields + 1] = type(field) == "string" and metrics.kind(metric) == kind and field or nil
    end
  end
  return fields
end

return metrics
