-- A whole policy with no library: grow while busy and getting work done, shrink while quiet.
return function(s)
  if s.throughput == 0 and s.waiting > 0 then
    return -- the database is stalled, and more connections would not help
  elseif s.utilization > 0.8 and s.max < 32 then
    return { max = s.max + 2, reason = "busy" }
  elseif s.utilization < 0.3 and s.max > 4 then
    return { max = s.max - 1, reason = "quiet" }
  end
end
