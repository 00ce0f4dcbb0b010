-- Room for 16 connections, and for 32 while callers are waiting.
return function(s)
  if s.waiting > 0 and s.busy >= 16 then
    return { max = 32, reason = "callers are waiting" }
  end
  if s.busy < 8 then
    return { max = 16, reason = "quiet" }
  end
end
