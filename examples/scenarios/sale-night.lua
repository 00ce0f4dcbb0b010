-- A sale that opens at midnight: browsing triples, and most orders are for two items.
--
--   cistern simulate examples/policies/double-11.lua --scenario examples/scenarios/sale-night.lua

local OPENS = "2026-11-11 00:00"

return {
  timezone = "Asia/Shanghai",
  start = "2026-11-10 23:55",
  duration = "15m",

  processes = 2,
  pool = { max = 8, acquire_timeout = "1s", clients = { reports = { max = 1 } } },
  database = { capacity = 16, connect_time = "100ms" },

  kinds = {
    browse = {
      rate = { { at = 0, rate = 80 }, { at = OPENS, rate = 240 }, { at = "10m", rate = 120 } },
      hold = "8ms",
    },
    order = {
      rate = { { at = 0, rate = 5 }, { at = OPENS, rate = 60 }, { at = "8m", rate = 20 } },
      hold = "40ms",
      table = "stock",
      hot = { keys = 2, share = 0.9, at = OPENS },
      retry = { count = 2, backoff = "500ms" },
    },
    report = { rate = 1 / 20, hold = "3s", client = "reports", acquire_timeout = "30s" },
  },

  -- A third of the first minute's requests come in its first five seconds.
  rushes = { { at = OPENS, over = "1m", share = 1 / 3, within = "5s" } },
  -- A migration locks the stock, and later a backup slows everything.
  stalls = { { at = "2026-11-11 00:06", duration = "8s", kinds = { "order" }, table = "stock" } },
  slowdowns = { { at = "13m", duration = "1m", factor = 2 } },
}
