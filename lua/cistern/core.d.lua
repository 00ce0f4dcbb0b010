---@meta cistern.core
-- The C module. A function that can fail returns nil, message, code, details.
-- luacheck: no unused, ignore 241

---@class cistern.core.Options
---@field set fun(self: cistern.core.Options, name: string, value: any): true?, string?, string?, table?
---@field set_client fun(self: cistern.core.Options, client: string, key?: string, value?: any): true?, string?, string?, table?
---@field clear_clients fun(self: cistern.core.Options)
---@field get fun(self: cistern.core.Options, name: string): string?

---@class cistern.core.Events
---@field select fun(self: cistern.core.Events, mask: number)
---@field next fun(self: cistern.core.Events): string?, table?

---@class cistern.core.Signal: userdata
---@field raise fun(self: cistern.core.Signal)
---@field lower fun(self: cistern.core.Signal)

---@alias cistern.core.Start fun(...): userdata?, string?, string?, table?
---@alias cistern.core.Change fun(handle: userdata, ...): true?, string?, string?, table?

---@class cistern.core
---@field version string
---@field null lightuserdata
---@field verbs table<string, integer> the kinds of request
---@field shapes table<string, integer> the ways to read a result
---@field kinds table<string, integer> the decoders that are built in
---@field markers table<string, table> the metatables of marked parameters
---@field event_names string[]
---@field bucket_bounds number[]
---@field now fun(): number
---@field defer_threads fun(defer: boolean)
---@field can_yield fun(): boolean
---@field protect fun(fn: function, ...): boolean, any
---@field nearest fun(name: string, names: string[]): string
---@field duration fun(name: string, value: any): number?, string?, string?, table?
---@field options fun(): cistern.core.Options
---@field pool fun(options: cistern.core.Options): userdata?, string?, string?, table?
---@field pool_name fun(handle: userdata): string
---@field configured fun(handle: userdata): cistern.core.Options
---@field start cistern.core.Change
---@field configure cistern.core.Change
---@field override cistern.core.Change
---@field warm cistern.core.Change
---@field pause fun(handle: userdata, paused: boolean)
---@field kill fun(handle: userdata, id?: integer, client?: string, idle_for?: number): integer
---@field stats fun(handle: userdata): table
---@field clients fun(handle: userdata): table[]
---@field connections fun(handle: userdata): table[]
---@field statements fun(handle: userdata): table[]
---@field subscribe fun(handle: userdata): cistern.core.Events
---@field send cistern.core.Start
---@field send_batch cistern.core.Start
---@field acquire cistern.core.Start
---@field ready cistern.core.Start
---@field close cistern.core.Start
---@field call_signal cistern.core.Start
---@field signal fun(): cistern.core.Signal
---@field finish fun(call: userdata): true?, string?, string?, table?
---@field take_lease fun(call: userdata): userdata?, string?, string?, table?
---@field take_rows fun(call: userdata, plans: table, arrays: boolean?, shape: integer): any, any, string?, table?
---@field release fun(lease: userdata)
---@field lease_state fun(lease: userdata): "idle"|"transaction"|"failed"|"busy"|"gone"|"released"
---@field has_session_state fun(lease: userdata): boolean
---@field done fun(call: userdata): boolean
---@field block fun(call: userdata)
---@field enlist fun(call: userdata): integer?
---@field next_ready fun(): integer?
---@field loop_fd fun(): integer?, string?, string?, table?
---@field loop_run fun()
---@field nginx_symbols fun(): true?, string?, string?, table?
---@field nginx_attach fun(): true?, string?, string?, table?
---@field nginx_add_waker fun(semaphore: any): integer, userdata
---@field nginx_park fun(call: userdata): integer?
---@field param_text fun(value: any): string?, string?
---@field set_encoder fun(encode: fun(value: table): string?, string?)
---@field decode fun(plan: any, text: string): any, string?
local core = {}

return core
