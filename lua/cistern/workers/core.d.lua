---@meta
-- The parts of `cistern.core` that serve worker pools.
-- luacheck: no unused, ignore 241

---@class cistern.core.Workers: userdata
---@field set_paths fun(self: cistern.core.Workers, path: string, cpath: string): true?, string?, string?, table?
---@field configure fun(self: cistern.core.Workers, settings: table): true?, string?, string?, table?
---@field start fun(self: cistern.core.Workers): true?, string?, string?, table?
---@field stats fun(self: cistern.core.Workers): table
---@field select fun(self: cistern.core.Workers, event: string, wanted: boolean)
---@field next fun(self: cistern.core.Workers): string?, table?
---@field shutdown fun(self: cistern.core.Workers, grace: number)
---@field shutdown_now fun(self: cistern.core.Workers): table[]

---@class cistern.core.Futures
---@field methods table what a future's userdata inherits from
---@field submit fun(handle: cistern.core.Workers, timing: table?, ...): cistern.Future?, any, string?, table? after a future, `true` means that it waits for room
---@field ended fun(handle: cistern.core.Workers): cistern.Future?, string?, string?, table?
---@field done fun(future: cistern.Future): boolean
---@field cancel fun(future: cistern.Future): boolean
---@field result fun(future: cistern.Future): ...
---@field watch fun(future: cistern.Future, signal: cistern.core.Signal): true?, string?, string?, table?
---@field unwatch fun(future: cistern.Future, signal: cistern.core.Signal)
---@field end_offer fun(future: cistern.Future): true?, string?, string?, table? ends its wait for room

---@class cistern.core
---@field workers fun(name: string, settings: table, path: string, cpath: string, max_memory: string, init: string?): cistern.core.Workers?, string?, string?, table?
---@field workers_preset fun(preset: string?): table
---@field task_stopping fun(): boolean
---@field future cistern.core.Futures
