return {
  query = function(pool, sql)
    return assert(pool:query(sql))[1]
  end,
}
