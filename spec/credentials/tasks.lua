local tasks = {}

-- Gives the refusal to change the pool's credentials from here.
function tasks.query_twice(pool)
  assert(pool:query "select 1")
  assert(pool:query "select 1")
  return (select(2, pool:configure { credentials = print }))
end

return tasks
