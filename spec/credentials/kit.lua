-- A private server with roles whose passwords change, and a table that stands for the store of secrets.

local postgres = require "spec.support.postgres"

local kit = { server = postgres.start() }

local roles, passwords = 0, 0

kit.server:sql "create table secrets (role text primary key, password text)"

local Role = {}
Role.__index = Role

--- Changes the password on the server and in the store at once, and returns it.
function Role:rotate(password)
  passwords = passwords + 1
  self.password = password or "s3cret-" .. passwords
  kit.server:sql(([[
    alter role %s password $p$%s$p$;
    insert into secrets values ('%s', $p$%s$p$) on conflict (role) do update set password = excluded.password
  ]]):format(self.name, self.password, self.name, self.password))
  return self.password
end

--- How many of its logins the server has refused.
function Role:refusals()
  return select(2, kit.server:log():gsub(('authentication failed for user "%s"'):format(self.name), ""))
end

function Role:sessions()
  return kit.server:sessions(("usename = '%s'"):format(self.name))
end

--- A new role, with the fields name, password, and a url that has no password.
function kit.role()
  roles = roles + 1
  local role = setmetatable({ name = "app" .. roles }, Role)
  role.url = kit.server:url_with { user = role.name }
  kit.server:sql(("create role %s login"):format(role.name))
  role:rotate()
  return role
end

return kit
