-- The table that the lookup benchmarks read. A row's balance follows from its id, so any answer can be checked.
local accounts = {
  ROWS = 100000,
  ONE = "select id, branch, balance, note from accounts where id = $1",
  RANGE = "select id, branch, balance, note from accounts where id between $1 and $2 order by id",
  FIND = 'SELECT * FROM "accounts" WHERE "id" = $1 LIMIT 1', -- as a Lapis model's `find`
  TOUCH = "update accounts set branch = branch where id = $1",
}

---@param id integer
---@return integer
function accounts.balance(id)
  return id * 7 % 1000
end

---Starts a PostgreSQL that has the table.
function accounts.start()
  local database = require("bench.harness").postgres { max_connections = 500, autovacuum = "off" }
  database:sql(([[
    create table accounts as
      select id, id / 1000 as branch, id * 7 %% 1000 as balance, repeat(md5(id::text), 2) as note
      from generate_series(1, %d) as id;
    alter table accounts add primary key (id)]]):format(accounts.ROWS))
  database:sql "vacuum analyze accounts"
  return database
end

return accounts
