local dates = require "cistern.base.dates"
local host = require "cistern.base.host"
local policy = require "cistern.policy"
local process = require "spec.support.process"
local window = require "cistern.policy.window"
local zone = require "cistern.base.zone"

local function generator(seed)
  return function(low, high)
    seed = seed * 48271 % 2147483647
    return low + seed % (high - low + 1)
  end
end

local function mutate(text, random, alphabet)
  for _ = 1, random(1, 3) do
    local at = random(1, #text + 1)
    local pick = alphabet and random(1, #alphabet)
    local added = alphabet and alphabet:sub(pick, pick) or string.char(random(0, 255))
    text = text:sub(1, at - 1) .. added:rep(random(0, 2)) .. text:sub(at + random(0, 2))
  end
  return text
end

describe("time zones", function()
  -- Both hemispheres, half-hour changes, a winter that is the exception, and changes at odd hours.
  local names = "Asia/Shanghai America/New_York Europe/Dublin Australia/Lord_Howe America/Santiago America/Nuuk "
    .. "Asia/Kathmandu Africa/Casablanca Asia/Jerusalem Pacific/Chatham Etc/GMT+5"
  for name in names:gmatch("%S+") do
    it("agree with date(1) in " .. name, function()
      local random, place, times, input = generator(#name), assert(zone.find(name)), {}, {}
      for i = 1, 300 do
        times[i] = random(0, 1100000) * 3600 + random(0, 59) * 60
      end
      -- And each side of every change in 2050, which only the file's closing rule describes.
      for time = 2524608000, 2556144000, 1800 do
        if place:offset(time) ~= place:offset(time - 1800) then
          times[#times + 1], times[#times + 2] = time, time - 60
        end
      end
      for i, time in ipairs(times) do
        input[i] = ("@%.0f\n"):format(time)
      end
      local output =
        process.check { "date", "-f-", "+%F %H:%M", input = table.concat(input), env = { TZ = name } }
      local lines = output:gmatch("[^\n]+")
      for _, time in ipairs(times) do
        assert.equal(lines(), dates.format(place:to_wall(time)))
        local wall = place:to_wall(time)
        assert.is_true(place:to_unix(wall) == time or place:to_unix(wall, true) == time)
      end
    end)
  end

  it("may be offsets, or names in another letter case", function()
    for name, hours in pairs {
      ["+08:00"] = 8,
      ["-0330"] = -3.5,
      ["UTC+8"] = 8,
      ["utc"] = 0,
      ["Z"] = 0,
      ["america/new york"] = -5,
    } do
      assert.equal(hours * 3600, assert(zone.find(name)):offset(0))
    end
    for _, name in ipairs { "", "+25:00", "+08:60", "8", "Asia", "../zoneinfo/UTC", "Asia/Shanghai\0" } do
      assert.matches("unknown time zone", select(2, zone.find(name)))
    end
  end)

  it("count days both ways over five centuries", function()
    for days = dates.days(1900, 1, 1), dates.days(2400, 1, 1), 13 do
      local year, month, day = dates.date(days)
      assert(day >= 1 and day <= dates.month_length(year, month) and dates.days(year, month, day) == days)
    end
  end)
end)

describe("damaged input", function()
  it("in a zone's file is refused or gives offsets, and never raises", function()
    local random, refused = generator(1), 0
    local seeds = { host.read_zone "Asia/Tokyo", host.read_zone "Australia/Lord_Howe" }
    for i = 1, 3000 do
      local data = seeds[i % 2 + 1]
      local footer = i % 3 == 0 and #data - 40 or 0
      data = data:sub(1, footer)
        .. mutate(data:sub(footer + 1), random, footer > 0 and "0159MJ,./:-+<>" or nil)
      local place = zone.parse("damaged", i % 10 == 0 and data:sub(1, random(0, #data)) or data)
      refused = refused + (place and 0 or 1)
      assert(not place or dates.format(place:to_wall(place:to_unix(random(0, 2000000000) * 2))))
    end
    assert.is_true(refused > 300 and refused < 2900)
  end)

  it("in a window is refused by name, or gives occurrences that move forward", function()
    local random, accepted = generator(2), 0
    local seeds = {
      { "23:50", "02:00:30" },
      { "Fri 18:00", "Mon 06:00" },
      { "12-31 23:00", "02-29 24:00" },
      { "2026-03-29 01:30", "2026-10-25T02:30" },
    }
    for i = 1, 3000 do
      local seed, alphabet = seeds[i % 4 + 1], "0012345699:-/. TF%\0"
      local given = { from = seed[1], to = seed[2] }
      local key = i % 3 == 0 and "from" or "to"
      given[key] = mutate(given[key], random, alphabet)
      local ok, message = pcall(policy.calendar, { given })
      if ok then
        accepted = accepted + 1
        local w = { from = window.moment("from", given.from), to = window.moment("to", given.to) }
        w.timezone = zone.find "Europe/Berlin"
        local time = 1767225600 + random(0, 400 * 86400)
        local found = window.occurrence(w, time)
        assert(found or w.from.kind == "once", given[key])
        assert(not found or found.to > time and found.to > found.from, given[key])
      else
        assert.matches("^policy%.calendar: window 1: ", message)
      end
    end
    assert.is_true(accepted > 200 and accepted < 2800)
  end)
end)
