-- For a day when reports and shoppers meet: reports may use the whole pool, until anyone browses.
return function(s)
  local browse = s.kinds.browse
  if browse and browse.arrival_rate > 0 then
    return { max = 16, clients = { reports = { max = 2, acquire_timeout = "2m" } }, reason = "shoppers first" }
  end
  return { max = 16, clients = {}, reason = "no shoppers" }
end
