local cistern = require "cistern"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local recording = require "cistern.recording"
local review = require "cistern.review"

local function recorded(night)
  local folder = process.directory "recording"
  local pool = assert(cistern.pool { url = postgres.shared().url, record = folder })
  assert(pool:wait_ready())
  night(pool)
  assert(pool:close())
  return review.run(recording.open { folder })
end

-- A busy machine may add causes of its own.
local function find(result, wanted)
  for _, episode in ipairs(result.episodes) do
    for _, cause in ipairs(episode.causes) do
      if cause.cause == wanted then
        return cause, episode
      end
    end
  end
  error("the review has no " .. wanted)
end

describe("a review of a real pool", function()
  it("finds the kind that a table's lock stalled", function()
    local locker = postgres.shared():connect()
    locker:sql "create table stock (n int)"
    local result = recorded(function(pool)
      local order = pool:with { client = "order" }
      for _ = 1, 110 do
        assert(order:query "select * from stock")
        cistern.sleep(0.01)
      end
      locker:sql "begin; lock table stock"
      assert.equal(
        "query_timeout",
        select(3, order:with({ query_timeout = 3.2 }):query "select * from stock")
      )
      locker:sql "rollback"
    end)
    assert.matches("'order' held 1 of the 10 connections", find(result, "stall").evidence)
    assert.same({ 111, 1 }, { result.total.calls, result.total.failed })
  end)

  it("finds a pause, and who gave it", function()
    local result = recorded(function(pool)
      pool:pause()
      for _ = 1, 3 do
        assert.equal("timeout", select(3, pool:with({ acquire_timeout = 0.02 }):query "select 1"))
      end
      pool:resume()
    end)
    local _, episode = find(result, "pause")
    local actions = {}
    for _, entry in ipairs(episode.events) do
      actions[#actions + 1] = entry.who == "operator" and entry.text or nil
    end
    assert.same({ "Paused the pool", "Resumed the pool" }, actions)
    assert.equal(3, episode.total.refused)
  end)
end)
