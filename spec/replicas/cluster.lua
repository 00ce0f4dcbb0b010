-- A primary and two streaming standbys, and the ways in which specs hold them back.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local postgres = require "spec.support.postgres"

local primary = postgres.start { settings = { wal_retrieve_retry_interval = "50ms" } }
primary:sql "create table notes (n int primary key); insert into notes values (0)"

local cluster = { primary = primary, standbys = { primary:start_standby(), primary:start_standby() } }

cluster.WHERE = "select inet_server_port()"

function cluster.url_of(server)
  return "postgresql://127.0.0.1:" .. server.port
end

cluster.urls = { cluster.url_of(cluster.standbys[1]), cluster.url_of(cluster.standbys[2]) }

function cluster.hold_back(standby)
  standby:sql "select pg_wal_replay_pause()"
  eventually(function()
    return standby:value "select pg_get_wal_replay_pause_state()" == "paused"
  end)
end

function cluster.let_go(standby)
  standby:sql "select pg_wal_replay_resume()"
end

function cluster.restore()
  for _, standby in ipairs(cluster.standbys) do
    if not standby.child:running() then
      standby:start()
    end
    cluster.let_go(standby)
  end
end

--- Waits until the pool's replicas are in these states, and returns them.
function cluster.await(pool, states)
  return eventually(function()
    local replicas, found = pool:replicas(), {}
    for place, replica in ipairs(replicas) do
      found[place] = replica.state
    end
    return table.concat(found, " ") == states and replicas, table.concat(found, " ")
  end, { sleep = cistern.sleep, what = "replicas that are " .. states })
end

--- Waits until a read of `source` is answered by `server`.
function cluster.await_read(source, server)
  eventually(function()
    return assert(source:query(cluster.WHERE))[1].inet_server_port == server.port
  end, { sleep = cistern.sleep, what = "a read at port " .. server.port })
end

return cluster
