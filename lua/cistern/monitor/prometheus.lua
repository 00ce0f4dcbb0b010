-- The figures in Prometheus's text format.
local access = require "cistern.monitor.access"
local agent = require "cistern.monitor.agent"
local core = require "cistern.core"
local kind_metrics = require "cistern.monitor.kind_metrics"
local metrics = require "cistern.monitor.metrics"
local status = require "cistern.monitor.status"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"

-- Of the core's buckets, every doubling from 65 microseconds to 69 seconds is exported.
local FIRST_BUCKET, LAST_BUCKET, BUCKET_STEP = 25, 105, 4

local ESCAPES = { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }

local function with_label(labels, name, value)
  return ('%s%s%s="%s"'):format(labels, labels == "" and "" or ",", name, (value:gsub('[\\"\n]', ESCAPES)))
end

local function add_sample(lines, name, labels, value)
  value = value == true and 1 or value or 0
  local format = labels == "" and "cistern_%s%s %.15g" or "cistern_%s{%s} %.15g"
  lines[#lines + 1] = format:format(name, labels, totals.round(value))
end

-- One with `bounds` has only those of the core's buckets.
local function add_histogram(lines, name, labels, histogram)
  local count, bounds = 0, histogram.bounds
  for index = 1, bounds and #bounds or LAST_BUCKET do
    count = count + (histogram.buckets[index] or 0)
    if bounds or index >= FIRST_BUCKET and (index - FIRST_BUCKET) % BUCKET_STEP == 0 then
      local bound = core.bucket_bounds[bounds and bounds[index] or index]
      add_sample(lines, name .. "_bucket", ('%s,le="%.12g"'):format(labels, bound), count)
    end
  end
  add_sample(lines, name .. "_bucket", labels .. ',le="+Inf"', histogram.count)
  add_sample(lines, name .. "_sum", labels, histogram.sum)
  add_sample(lines, name .. "_count", labels, histogram.count)
end

local function value_of(source, figures)
  if type(source) == "function" then
    return source(figures)
  elseif type(source) == "table" then
    return tables.pick(figures, source)
  end
  return figures[source]
end

-- A subject is { labels, figures }.
local function add_metric(lines, metric, subjects)
  local name, source, help, label = metric[1], metric[2], metric[3], metric[4]
  local kind = metrics.kind(metric)
  ---@type string?
  local head = ("# HELP cistern_%s %s\n# TYPE cistern_%s %s"):format(name, help, name, kind)
  for _, subject in ipairs(subjects) do
    local labels, value = subject[1], value_of(source, subject[2])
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

-- Processes differ while an edit or a reload goes round.
local function policies_in_use(snapshots, pool_name, reveal)
  local hashes, windows = {}, {}
  for _, snapshot in ipairs(snapshots) do
    local pool = snapshot.current and snapshot.gauges.pools[pool_name]
    local policy = pool and pool.policy or {}
    local window = policy.window
    if window and not reveal then
      window = policy.window_is_private and status.HIDDEN or access.without_addresses(window)
    end
    hashes[policy.hash or ""], windows[window or ""] = true, true
  end
  hashes[""], windows[""] = nil, nil
  return { hashes = next(hashes) and hashes, windows = next(windows) and windows }
end

---@param view cistern.MonitorView
---@return string
return function(view)
  local snapshots = status.choose(agent.gather(), view.worker)
  local by_name, pools, clients, kinds = totals.of(snapshots, "pools"), {}, {}, {}
  for index, name in ipairs(tables.keys(by_name)) do
    local pool, labels = by_name[name], with_label("", "pool", name)
    pools[index], pool.policies = { labels, pool }, policies_in_use(snapshots, name, view.reveal)
    add_subjects(clients, labels, "client", status.clients(pool, view.reveal))
    add_subjects(kinds, labels, "kind", kind_metrics.labelled(name, pool.by_kind))
  end
  local lines = {}
  for _, group in ipairs {
    { metrics.SERVER, { { "", server_figures(snapshots) } } },
    { metrics.POOL, pools },
    { metrics.CLIENT, clients },
    { metrics.KIND, kinds },
    { metrics.WORKERS, add_subjects({}, "", "workers", totals.of(snapshots, "worker_pools")) },
  } do
    for _, metric in ipairs(group[1]) do
      add_metric(lines, metric, group[2])
    end
  end
  return table.concat(lines, "\n") .. "\n"
end
