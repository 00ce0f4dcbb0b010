-- The line that holds one second of one process. docs/recording.md has the format.

local packed = {}

local byte, floor = string.byte, math.floor
local SPACE, FINAL, LEADING, LAST = byte(" #cz", 1, 4)
local LONGEST = 7000 -- bytes that string.byte can return at once, on LuaJIT
local POOL_FIELDS, KIND_FIELDS = 16, 22

local SECONDS = { [0] = 0 }
for code = 1, 1535 do
  SECONDS[code] = 2 ^ ((code - 1) / 32) * 1e-6
end

---@class cistern.recording.Kind
---@field arrivals number
---@field released number
---@field hold_seconds number of the released
---@field hold_squares number the sum of their squares
---@field least_hold number the shortest of them, or 0 if there is none
---@field service_seconds number the part of `hold_seconds` in which a statement ran
---@field company number the sum, over them, of the calls of their key or else their kind that were out when they began
---@field company_squares number
---@field company_holds number the sum of each one's company times its hold
---@field busy_seconds number
---@field busy number at the second's end
---@field waiting number at the second's end
---@field wait_seconds number of those that got a connection
---@field longest_wait number
---@field timeouts number
---@field rejected number
---@field errors number
---@field query_timeouts number
---@field keyed number arrivals that had a key
---@field hot number and those whose key was a frequent one
---@field hot_keys number how many equally frequent keys would be as concentrated

---One second, added up over the processes that recorded it.
---@class cistern.recording.Second
---@field time integer
---@field processes integer
---@field min number
---@field max number
---@field open_seconds number
---@field open number
---@field busy number
---@field waiting number
---@field waiting_at_cap number of those, held back by a rule's max
---@field waiting_for_key number and by max_per_key
---@field opened number
---@field connect_seconds number
---@field connect_errors number
---@field fleet_share number
---@field leaked number
---@field paused integer how many of the processes were so
---@field down integer
---@field overridden integer
---@field late integer how many could not write in time. What they saw meanwhile is spread evenly
---@field arrivals_by_process table<string, number>
---@field kinds table<string, cistern.recording.Kind>

---Reads a line into `numbers`: the pool's, and then as many for each kind.
---@param line string without its end
---@param numbers integer[]
---@return integer? count nil if the line is malformed
function packed.decode(line, numbers)
  local count, group_end, leading = 0, POOL_FIELDS, 0
  line = line .. " "
  for from = 1, #line, LONGEST do
    local codes = { byte(line, from, from + LONGEST - 1) }
    for i = 1, #codes do
      local code = codes[i]
      if code >= LEADING then
        if code > LAST or leading > 2 ^ 32 then
          return nil
        end
        leading = leading * 24 + code - LEADING
      elseif code >= FINAL then
        count = count + 1
        numbers[count], leading = leading * 64 + code - FINAL, 0
      elseif code == SPACE and leading == 0 and count <= group_end then
        for unwritten = count + 1, group_end do
          numbers[unwritten] = 0
        end
        count, group_end = group_end, group_end + KIND_FIELDS
      else
        return nil
      end
    end
  end
  return count
end

---@param numbers integer[] a decoded line
---@return integer first the Unix time at which it starts
---@return integer length how many seconds it covers
function packed.span(numbers)
  return numbers[1], numbers[16] + 1
end

local function busy_code(n, at)
  local offset = n[at + 7]
  return n[at + 4] + floor(offset % 2 == 0 and offset / 2 or -(offset + 1) / 2)
end

---Whether each kind in a decoded line has been declared, and each of its times can be one.
---@param numbers integer[]
---@param count integer
---@param names table<integer, string> by id
---@return boolean
function packed.is_sound(numbers, count, names)
  for at = POOL_FIELDS, count - 1, KIND_FIELDS do
    local longest = math.max(numbers[at + 4], numbers[at + 6], numbers[at + 14], numbers[at + 15])
    if not names[numbers[at + 1]] or longest > #SECONDS or not SECONDS[busy_code(numbers, at)] then
      return false
    end
  end
  return math.max(numbers[4], numbers[11]) <= #SECONDS
end

---@param time integer
---@return cistern.recording.Second
function packed.new_second(time)
  -- stylua: ignore
  return {
    time = time, processes = 0, min = 0, max = 0, open_seconds = 0, open = 0, busy = 0, waiting = 0, opened = 0,
    connect_seconds = 0, connect_errors = 0, fleet_share = 0, leaked = 0, paused = 0, down = 0, overridden = 0,
    late = 0, waiting_at_cap = 0, waiting_for_key = 0, arrivals_by_process = {}, kinds = {},
  }
end

---@return cistern.recording.Kind
function packed.new_kind()
  -- stylua: ignore
  return {
    arrivals = 0, released = 0, hold_seconds = 0, hold_squares = 0, least_hold = 0, service_seconds = 0,
    busy_seconds = 0, busy = 0, waiting = 0, wait_seconds = 0, longest_wait = 0, timeouts = 0, rejected = 0,
    errors = 0, query_timeouts = 0, keyed = 0, hot = 0, hot_keys = 0, company = 0, company_squares = 0,
    company_holds = 0,
  }
end

local function add_holds(kind, n, at, part)
  local released, held, least = n[at + 3], SECONDS[n[at + 4]], SECONDS[n[at + 6]]
  if kind.released == 0 or least < kind.least_hold then
    kind.least_hold = least
  end
  kind.released = kind.released + released * part
  kind.hold_seconds = kind.hold_seconds + held * part
  kind.hold_squares = kind.hold_squares + held * held / released * (1 + (n[at + 5] / 16) ^ 2) * part
  kind.service_seconds = kind.service_seconds + held * (1 - n[at + 11] / 63) * part
  if n[at + 8] + n[at + 9] > 0 then
    local company, spread, correlation = n[at + 8] / 16, n[at + 9] / 16, n[at + 10] / 31.5 - 1
    kind.company = kind.company + company * released * part
    kind.company_squares = kind.company_squares + (company ^ 2 + spread ^ 2) * released * part
    kind.company_holds = kind.company_holds + (company + correlation * spread * n[at + 5] / 16) * held * part
  end
end

-- The processes are taken to see the same hot keys.
local function add_keys(kind, n, at, arrivals)
  local hot = arrivals * n[at + 21] / 63
  if hot > 0 then
    kind.hot_keys = (kind.hot_keys * kind.hot + n[at + 22] / 16 * hot) / (kind.hot + hot)
  end
  kind.keyed, kind.hot = kind.keyed + arrivals * n[at + 20] / 63, kind.hot + hot
end

local function add_kind(kind, n, at, part)
  local arrivals = n[at + 2] * part
  kind.arrivals = kind.arrivals + arrivals
  kind.busy_seconds = kind.busy_seconds + SECONDS[busy_code(n, at)] * part
  kind.busy, kind.waiting = kind.busy + n[at + 12], kind.waiting + n[at + 13]
  if n[at + 3] > 0 then
    add_holds(kind, n, at, part)
  end
  if n[at + 14] > 0 then
    kind.wait_seconds = kind.wait_seconds + SECONDS[n[at + 14]] * part
    kind.longest_wait = math.max(kind.longest_wait, SECONDS[n[at + 15]])
  end
  if n[at + 16] + n[at + 17] + n[at + 18] + n[at + 19] > 0 then
    kind.timeouts, kind.rejected = kind.timeouts + n[at + 16] * part, kind.rejected + n[at + 17] * part
    kind.errors, kind.query_timeouts =
      kind.errors + n[at + 18] * part, kind.query_timeouts + n[at + 19] * part
  end
  if n[at + 20] > 0 then
    add_keys(kind, n, at, arrivals)
  end
  return arrivals
end

---Adds one second's share of a sound line.
---@param second cistern.recording.Second
---@param n integer[] the decoded line
---@param count integer
---@param names table<integer, string>
---@param process string
function packed.add(second, n, count, names, process)
  local part, flags = n[16] > 0 and 1 / (n[16] + 1) or 1, n[13]
  second.processes, second.late = second.processes + 1, second.late + math.min(n[16], 1)
  second.min, second.max = second.min + n[2], second.max + n[3]
  second.open_seconds = second.open_seconds + SECONDS[n[4]] * part
  second.open, second.busy, second.waiting = second.open + n[5], second.busy + n[6], second.waiting + n[7]
  second.opened = second.opened + n[10] * part
  second.connect_seconds = second.connect_seconds + SECONDS[n[11]] * part
  second.connect_errors = second.connect_errors + n[12] * part
  second.paused, second.down = second.paused + flags % 2, second.down + floor(flags / 2) % 2
  second.overridden = second.overridden + floor(flags / 4) % 2
  second.fleet_share, second.leaked = second.fleet_share + n[14], second.leaked + n[15]
  second.waiting_at_cap, second.waiting_for_key = second.waiting_at_cap + n[8], second.waiting_for_key + n[9]
  local kinds, arrivals = second.kinds, second.arrivals_by_process[process] or 0
  for at = POOL_FIELDS, count - 1, KIND_FIELDS do
    local name = names[n[at + 1]]
    kinds[name] = kinds[name] or packed.new_kind()
    arrivals = arrivals + add_kind(kinds[name], n, at, part)
  end
  second.arrivals_by_process[process] = arrivals
end

return packed
