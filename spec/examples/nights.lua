-- The night that each example policy is for, and what the policy promises on it.

---@class spec.Promise
---@field night spec.Night with the pool that it has either way
---@field gains table<string, table<string, number>> by kind and figure: how many times better, at least
---@field costs table<string, table<string, number>> and how many times worse, at most

-- A server with 8 cores, 2 ms away, to which a connect with TLS takes a while.
local DATABASE = { capacity = 8, contention = 0.005, connect_time = 0.15 }

local function browse(rate, name)
  return { name = name or "browse", client = "browse", rate = rate, hold = 0.012, network = 0.004 }
end

local function order(name, rate, items)
  return {
    name = name,
    client = "checkout",
    rate = rate,
    hold = 0.025,
    network = 0.022, -- a call to the payment provider, with the stock's row locked
    locked_network = 0.02,
    variation = 0.2,
    table = "sku",
    keys = items,
    locks_row = true,
    passes_key = true,
    contention = 0.01,
  }
end

local function reports(rate)
  return { name = "reports", client = "reports", rate = rate, hold = 2, query_timeout = 120 }
end

---@type table<string, spec.Promise>
return {
  ["policies/double-11.lua"] = {
    night = {
      at = "2026-11-10 23:59",
      timezone = "Asia/Shanghai",
      duration = 200,
      pool = { max = 48 },
      database = DATABASE,
      kinds = {
        browse { [0] = 20, [60] = 0, [62] = 600 },
        browse({ [60] = 600, [62] = 0 }, "browse at midnight"),
        order("order", { [0] = 2, [60] = 60 }, 100000),
        order("sale order", { [60] = 170 }, 2),
        reports { [90] = 2, [110] = 0 },
      },
    },
    gains = {
      browse = { latency_p99 = 5 },
      ["browse at midnight"] = { latency_p99 = 2 },
      ["sale order"] = { latency_p99 = 4 },
    },
    costs = { reports = { latency_p99 = 5 } },
  },

  ["policies/flash-sale.lua"] = {
    night = {
      at = "2026-03-06 11:59",
      timezone = "Europe/London",
      duration = 300,
      pool = { max = 16 },
      database = DATABASE,
      kinds = {
        browse { [0] = 30, [60] = 150 },
        order("order", 10, 100000),
        order("sale order", { [60] = 150 }, 1),
      },
    },
    gains = { ["sale order"] = { latency_p50 = 6, latency_p99 = 6 } },
    -- A long queue still has buyers in it when the sale ends.
    costs = { ["sale order"] = { served = 1.03 } },
  },

  ["policies/black-friday.lua"] = {
    night = {
      at = "2026-11-27 10:00",
      timezone = "America/New_York",
      pool = { min = 32, max = 32 }, -- it has been this busy for hours
      database = DATABASE,
      kinds = {
        browse(500),
        order("order", 50, 100000),
        { name = "recommendations", client = "recommendations", rate = 100, hold = 0.05 },
        reports(0.4),
      },
    },
    gains = { browse = { latency_p50 = 2, latency_p99 = 2 }, order = { latency_p99 = 1.2 } },
    costs = { recommendations = { served = 1.7 } },
  },

  ["policies/618.lua"] = {
    night = {
      at = "2026-06-10 21:00",
      timezone = "Asia/Shanghai",
      duration = 120,
      pool = { min = 24, max = 24 },
      database = DATABASE,
      kinds = {
        browse(400),
        order("order", 30, 100000),
        { name = "cart", rate = 80, hold = 0.008, network = 0.004 },
      },
      locks = { { at = 20, duration = 45, kinds = { "order", "cart" }, table = "prices" } },
    },
    gains = { order = { failure_p50 = 10 }, cart = { failure_p50 = 10 } },
    -- Those who come in the lock's last seconds could have waited it out.
    costs = { order = { served = 1.1 }, cart = { served = 1.1 } },
  },

  ["policies/nightly-batch.lua"] = {
    night = {
      at = "2026-03-04 01:00",
      timezone = "Europe/Berlin",
      duration = 120,
      pool = { max = 32 },
      database = DATABASE,
      kinds = {
        browse(20),
        order("order", 2, 100000),
        { name = "batch", client = "batch", rate = { [10] = 800, [11] = 0 }, hold = 0.5 },
      },
    },
    gains = { batch = { served = 4 }, browse = { latency_p99 = 1.4 } },
    costs = { batch = { latency_p99 = 10 } },
  },

  ["policies/by-hand.lua"] = {
    night = {
      duration = 180,
      pool = { max = 32 },
      database = DATABASE,
      kinds = {
        browse(300),
        order("order", 20, 100000),
        { name = "search", rate = { [0] = 30, [20] = 0, [150] = 30 }, hold = 0.01 },
        { name = "search by scan", work = "search", rate = { [20] = 30, [135] = 0 }, hold = 1 },
      },
    },
    gains = { browse = { latency_p50 = 1.8, latency_p99 = 1.8 } },
    costs = { ["search by scan"] = { served = 1.5 } },
  },

  ["embed/policy.lua"] = {
    night = {
      pool = { max = 16 },
      database = { capacity = 4, contention = 0.005, connect_time = 0.15 },
      kinds = { browse(100), reports { [10] = 20, [12] = 0 } },
    },
    gains = { browse = { latency_p99 = 1.5 }, reports = { served = 1.5 } },
    costs = { reports = { latency_p99 = 6 } },
  },
}
