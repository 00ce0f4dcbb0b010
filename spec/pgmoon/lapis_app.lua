-- An ordinary use of Lapis's database layer, which knows nothing of cistern.
local assert = require "luassert"

require "lapis.config"("development", { postgres = {}, logging = { queries = false } })

local Model = require("lapis.db.model").Model
local db = require "lapis.db"
local migrations = require "lapis.db.migrations"
local schema = require "lapis.db.schema"

local types = schema.types
local steps = {
  function()
    schema.create_table("users", {
      { "id", types.serial },
      { "name", types.varchar },
      { "tags", types.text { array = true, null = true } },
      { "created_at", types.time },
      { "updated_at", types.time },
      "PRIMARY KEY (id)",
    })
    schema.create_index("users", "name", { unique = true })
  end,
  function()
    schema.create_table(
      "posts",
      { { "id", types.serial }, { "user_id", types.foreign_key }, "PRIMARY KEY (id)" }
    )
    schema.add_column("posts", "price", types.numeric)
  end,
}
migrations.run_migrations(steps, nil, { transaction = "individual" })
steps[3] = function()
  schema.drop_table "posts"
  db.query "select 1/0"
end
assert.error_matches(function()
  migrations.run_migrations(steps, nil, { transaction = "global" })
end, "ERROR: division by zero")
db.query "ROLLBACK"
assert.equal(2, migrations.LapisMigrations:count())

local Users = Model:extend("users", { timestamp = true })
local Posts = Model:extend "posts"

local user = Users:create { name = "o'neill", tags = db.array { "a", "b c" } }
assert.equal(1, user.id)
assert.is_true(db.is_array(Users:find(1).tags))
assert.same({ "a", "b c" }, Users:find({ name = "o'neill" }).tags)
assert.is_true((user:update { tags = db.NULL }))
assert.is_nil(user:refresh().tags)
assert.error_matches(function()
  Users:create { name = "o'neill" }
end, "duplicate key")

for n = 1, 5 do
  Posts:create { user_id = user.id, price = n + 0.5 }
end
local pager = Posts:paginated("order by id", { per_page = 2 })
assert.equal(3, pager:num_pages())
local page = pager:get_page(3)
Users:include_in(page, "user_id")
assert.same({ 5.5, "o'neill" }, { page[1].price, page[1].user.name })
assert.is_true((page[1]:delete()))
assert.equal(4, db.update("posts", { price = 0 }).affected_rows)
assert.equal("price", Posts:columns()[3].column_name)
