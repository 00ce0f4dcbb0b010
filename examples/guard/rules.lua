-- Rules for `cistern guard`. The first one that matches a session applies to it.
return {
  warn_at = 0.8,
  { name = "the app", user = "shop", address = "10.2.0.0/16" }, -- allowed, with no limits
  { name = "cron", user = "batch", max = 4, per = "address", max_idle = "5m", on_violation = "terminate" },
  {
    name = "people",
    application = "psql*",
    max_idle_in_transaction = "1m",
    reclaim_after = "10m",
    on_violation = "terminate",
  },
  { name = "everyone else", deny = true }, -- reported, and left alone
}
