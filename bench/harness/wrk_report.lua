-- wrk runs this, to end its output with a line of figures that the harness reads.
-- luacheck: globals done

function done(summary, latency)
  local errors = summary.errors
  print(
    ("count=%d seconds=%g wrong=%d p50=%g p99=%g"):format(
      summary.requests,
      summary.duration / 1e6,
      errors.connect + errors.read + errors.write + errors.status + errors.timeout,
      latency:percentile(50) / 1e6,
      latency:percentile(99) / 1e6
    )
  )
end
