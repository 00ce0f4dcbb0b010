local cjson = require "cjson"
local files = require "cistern.base.files"
local process = require "spec.support.process"
local recording = require "cistern.recording"
local recordings = require "spec.support.recordings"
local review = require "cistern.review"
local tables = require "cistern.base.tables"

local START = recordings.START
local CALM = { kinds = { browse = { arrivals = 100, hold = 0.002 } } }
local DOWN = { down = true, open = 0, kinds = { browse = { arrivals = 100, rejected = 100 } } }

local function write(plan, is_down)
  return recordings.write(tables.merge({
    seconds = 60,
    second = function(t)
      return is_down and is_down(t) and DOWN or CALM
    end,
  }, plan))
end

local function from_20_to_25(t)
  return t >= 20 and t < 25
end

local function cistern(...)
  return process.run(process.lua { "lua/bin/cistern", "review", ... })
end

-- The terminal's text with its lines joined, the page, and the text as it is.
local function told(...)
  local path = process.directory "review" .. "/review.html"
  local run = cistern("--report", path, ...)
  assert(run.status == 0, run.errors)
  return run.output:gsub("%s+", " "), assert(files.read(path)), run.output
end

local function pools(...)
  local run = cistern("--json", ...)
  assert(run.status == 0, run.errors)
  return cjson.decode(run.output).pools
end

local function says(text, ...)
  for _, part in ipairs { ... } do
    assert.matches(part, text, 1, true)
  end
end

describe("cistern review", function()
  it("tells a calm night in a few lines", function()
    local text, page, lines = told((write {}))
    assert.matches("^No trouble for callers in 60 s%. 6,000 calls, with none refused or failed%.", text)
    assert.is_true(select(2, lines:gsub("\n", "")) <= 10)
    says(page, "No trouble for callers")
  end)

  it("leads with the verdict, in the zone asked for, on a page that needs nothing else", function()
    local text, page = told(write({}, from_20_to_25), "--timezone", "Asia/Shanghai")
    assert.matches("^Callers suffered once, for 5 s of 60 s%. At 08:00:20: the database was down%.", text)
    says(text, "08:00:20 to 08:00:25 (5 s)", "500 refused (100%)", "No policy or operator acted")
    says(page, "The database was down", "08:00:20 to 08:00:25", 'class="band"')
    for _, pattern in ipairs { "<script", "src=", "url%(", 'href="[^#]' } do
      assert.is_nil(page:find(pattern))
    end
  end)

  it("gives one row to what 48 processes did, and says what was not applied", function()
    local folder
    for i = 1, 48 do
      local lag = i / 100
      -- stylua: ignore
      folder = write({ folder = folder, seconds = 30, events = {
        { at = 5 + lag, type = "decision", options = { max = "12" }, reason = i .. " are busy", window = "sale" },
        { at = 21 + lag, type = "action", action = "override", options = { max = "4" }, duration = 600, reason = "easy" },
        { at = 22 + lag, type = "decision", options = { max = "30" }, reason = "rush", applied = false },
        { at = 23 + lag, type = "action", action = "kill", count = 2 },
      } }, from_20_to_25)
    end
    local text = told(folder)
    says(
      text,
      "before policy Set max 12 in the window 'sale': 1 are busy [applied, 48 processes]",
      "during operator Overrode the policy with max 4 for 10 min: easy [48 processes]",
      "during policy Set max 30: rush [not applied: overridden, 48 processes]",
      "Killed 96 connections"
    )
    assert.equal(1, select(2, text:gsub("Overrode", "")))
  end)

  it("keeps apart the same action given twice, and tells what a change of settings changed", function()
    local events = {
      { at = 1, type = "action", action = "pause" },
      { at = 2, type = "action", action = "resume" },
      { at = 3, type = "action", action = "pause" },
      {
        at = 4,
        type = "settings",
        options = { min = "2", max = "20" },
        clients = { bots = { deny = "true" } },
      },
    }
    local text = told((write { events = events }))
    assert.equal(2, select(2, text:gsub("Paused the pool", "")))
    says(text, "Configured max 20; rule 'bots' (deny true)")
  end)

  it("counts reloads and unclosed processes, and shows gaps and a torn line", function()
    local folder = write { seconds = 20 }
    write { folder = folder, start = START + 19, seconds = 21, killed = true }
    local _, path = write { folder = folder, start = START + 100, seconds = 20, killed = true }
    assert(files.write(path, assert(files.read(path)):sub(1, -4)))
    local text, page = told(folder)
    for _, output in ipairs { text, page } do
      says(
        output,
        "1 reload or restart",
        "1 ended without closing",
        "1 not closed at the end",
        "is cut short"
      )
      says(output, "nothing was recorded for 60 s: 00:00:40 to 00:01:40")
    end
  end)

  it("takes neither processes that start together nor one that joins later for a reload", function()
    local folder = write { start = START + 1, seconds = 5 }
    write { folder = folder, seconds = 4 }
    assert.equal(0, pools(folder)[1].processes.reloads)
    write { folder = folder, start = START + 10, seconds = 30 }
    write { folder = folder, start = START + 20, seconds = 20 }
    assert.equal(1, pools(folder)[1].processes.reloads)
  end)

  it("counts each process that a reload gave new settings, and not the old ones beside them", function()
    local folder = process.directory "recording"
    for _ = 1, 2 do
      write { folder = folder, seconds = 31, start = START - 10 }
      write({ folder = folder, start = START + 20, options = { min = "2", max = "7" } }, function(t)
        return t < 5
      end)
    end
    local text = told(folder)
    says(text, "Configured max 7 [2 processes]", "the database was down.")
  end)

  it("tells what a dry run would have set, and that nobody acted", function()
    local events = { { at = 21, type = "dry_run", options = { max = "30" }, reason = "busy" } }
    local text = told((write({ events = events }, from_20_to_25)))
    says(text, "1 decision in a dry run", "would have set max 30: busy", "No policy or operator acted")
  end)

  it("keeps names and reasons as text", function()
    local name = '<script>"x"</script>\27[2J\226\128\174{title}%1'
    local folder = recordings.write {
      pool = name,
      host = name,
      seconds = 5,
      clients = { [name] = { deny = "true" } },
      events = { { at = 1, type = "action", action = "pause", reason = name .. "\255" } },
      second = function()
        return { kinds = { [name] = { arrivals = 9, rejected = 9 } } }
      end,
    }
    local text, page = told(folder)
    for _, output in ipairs { text, page } do
      assert.is_nil(output:find "[\27\255]" or output:find "\226\128\174")
    end
    assert.is_nil(page:find "<script")
    says(page, "&lt;script&gt;&quot;x&quot;", "{title}%1")
    assert.equal(name, pools(folder)[1].kinds[1].name)
  end)

  it("reviews each pool, or one, and a part of the night", function()
    local folder = write({ pool = "shop", folder = write { pool = "batch" } }, from_20_to_25)
    local both = pools(folder)
    assert.same(
      { "shop", 1, "batch", 0 },
      { both[1].pool, #both[1].episodes, both[2].pool, #both[2].episodes }
    )
    local episode = both[1].episodes[1]
    assert.same(
      { "2026-11-11T00:00:20Z", 5, "down" },
      { episode.from, episode.seconds, episode.causes[1].cause }
    )
    says(select(2, told(folder)), "Pool batch", "Pool shop")
    local part =
      pools(folder, "--pool", "shop", "--from", "2026-11-11 00:00:22", "--to", "2026-11-11 00:00:40")
    assert.same({ 1, 18, 300 }, { #part, part[1].seconds, part[1].total.refused })
    says(told(folder, "--from", "2027-01-01"), "Nothing was recorded in this period")
  end)

  it("refuses bad input by its cause", function()
    local folder, path = write {}
    for message, arguments in pairs {
      ["there is no recording"] = { process.directory "empty" },
      ["version 2"] = { (write { version = 2 }) },
      ["no pool named"] = { folder, "--pool", "other" },
      ["cannot write"] = { folder, "--report", folder .. "/missing/review.html" },
      ["will not write over"] = { folder, "--report", path },
    } do
      local run = cistern((table.unpack or unpack)(arguments))
      assert.equal(2, run.status)
      says(run.errors, message)
    end
  end)
end)

describe("a review of a long night", function()
  it("keeps a short incident at its full height, and breaks its lines at a gap", function()
    local folder = write({ seconds = 6000 }, function(t)
      return t == 4321
    end)
    write { folder = folder, start = START + 80000 }
    local points, highest, stretches = review.run(recording.open { folder }).timeline:points "refused", 0, 0
    for _, point in ipairs(points) do
      highest, stretches = math.max(highest, point[2]), stretches + (point.after_gap and 1 or 0)
    end
    assert.same({ 100, 2 }, { highest, stretches })
  end)

  it("keeps its worst episode and its rare events among very many", function()
    local events = { { at = 4000.5, type = "action", action = "kill", count = 1 } }
    for at = 0, 5999, 12 do
      events[#events + 1] = { at = at, type = "decision", options = { max = tostring(at) } }
    end
    local folder = write({ seconds = 6000, events = events }, function(t)
      return t % 20 == 0 or t > 5000 and t < 5005
    end)
    local pool = pools(folder)[1]
    assert.same({ 300, 100 }, { pool.episode_count, #pool.episodes })
    assert.is_true(#pool.events <= 204)
    local text, page = told(folder)
    says(
      text,
      "Callers suffered 300 times",
      "The worst was at 01:23:20",
      "500 decisions",
      "Killed 1 connection"
    )
    assert.is_true(#page < 400000)
  end)
end)
