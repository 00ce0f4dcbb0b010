-- Looks for the samples that take a script into each of its branches. It varies the scene that came closest to a
-- row that has not run, and then holds scenes for a long time, for scripts that count runs or wait.
local figures = require "cistern.check.figures"
local hints = require "cistern.check.hints"
local scenes = require "cistern.check.scenes"
local source = require "cistern.check.source"
local tables = require "cistern.base.tables"

local SECONDS, AFTER_FAILURE = 1.2, 0.1 -- of work
local PATIENCE = 300 -- scenes in a row that reach nothing new, which end a round
local MOST_OPEN = 24
local LONGEST_COUNT, LONGEST_INTERVAL = 1500, 86400

---@class cistern.check.Explorer
---@field subject cistern.check.Subject
---@field hints cistern.check.Hints
---@field maker cistern.check.Maker
---@field usual cistern.check.Fact the clock of a scene that has none
---@field open table[] the copies that are kept with their state, oldest first and by `key`
local Explorer = {}
Explorer.__index = Explorer

-- The pool that a scene needs, when it starts and for how long, and a key that is the same for the same pool.
function Explorer:stage(scene)
  local given = self.subject.setup
  local setup, clock, words = tables.copy(given), self.usual, {}
  for _, fact in ipairs(scene) do
    local part = fact.part
    local word = ("%s %s %s"):format(part, tostring(fact.field), tostring(fact.value)) ---@type string?
    if part == "clock" then
      clock = fact
    elseif part == "param" then
      setup.params = tables.merge(setup.params, { [fact.field] = fact.value })
      setup.is_supposed = true
    elseif part == "size" then
      setup.min, setup.max, setup.limit, setup.is_supposed, setup.is_guess = nil, fact.value, nil, true, true
    elseif part == "rules" then
      setup.clients, setup.is_supposed, setup.is_guess = { [fact.value] = { max = 4 } }, true, true
    elseif part == "fleet" and not setup.budget then
      setup.budget, setup.is_supposed, word = 1000, true, part
    elseif part == "workers" and not setup.workers then
      setup.workers, setup.is_supposed, word = 64, true, part
    elseif fact.field ~= "overridden" then -- that one gets a copy of its own, since its sizes do not count
      word = nil
    end
    words[#words + 1] = word
  end
  table.sort(words)
  return setup, clock, table.concat(words, "\n")
end

function Explorer:trial_for(scene)
  local setup, clock, key = self:stage(scene)
  local open = self.open
  if open[key] and open[key].pool.time < clock.value + clock.lasts - 1 then
    return open[key]
  end
  local trial = self.subject:open(clock.value - 1, setup)
  trial.key, open[key], open[#open + 1] = key, trial, trial
  if #open > MOST_OPEN then
    local oldest = table.remove(open, open[1].key == "" and 2 or 1)
    open[oldest.key] = open[oldest.key] ~= oldest and open[oldest.key] or nil
    oldest:close()
  end
  return trial
end

function Explorer:play(scene, steps, trial, interval)
  trial = trial or self:trial_for(scene)
  trial.pool.interval = interval or 1
  for _, fact in ipairs(interval and {} or scene) do
    if fact.field == "interval" then
      trial.pool.interval = math.min(math.max(fact.value, 0.05), LONGEST_INTERVAL)
    end
  end
  local made, min, max
  return trial:run(scene, scene, steps, function(pool)
    if pool.min ~= min or pool.max ~= max or pool.configured.budget or pool.configured.workers then
      made, min, max = figures.of(scene, pool, self.subject.processes), pool.min, pool.max
    end
    return made
  end)
end

-- The rows that have not run and follow one that has, each with the scene that got that far.
function Explorer:frontier()
  local reached, targets, last, previous = self.subject.reached, {}, {}, nil
  for _, token in ipairs(self.subject.source.tokens) do
    local has_code = token.type ~= "mark" or token.text == "return"
    if reached[token.row] then
      last, previous = reached[token.row], token.row
    elseif has_code and previous and token.row ~= previous then
      targets[#targets + 1], previous = { row = token.row, scene = last }, nil
    end
  end
  return targets
end

-- The scenes that were the first to reach some row, or one of these, from the top of the script down.
function Explorer:pioneers(rows)
  local list, seen = {}, {}
  for row = 1, #self.subject.source.lines do
    local scene = (not rows or rows[row]) and self.subject.reached[row]
    if scene and not seen[scene] then
      list[#list + 1], seen[scene] = scene, true
    end
  end
  return list
end

-- Even a script whose every row has run may fail on other values, unless it has failed already.
function Explorer:patience()
  local is_done = self.subject.failures[1] and self:has_reached_all()
  return is_done and PATIENCE / 10 or PATIENCE
end

function Explorer:has_reached_all()
  return not source.unreached(self.subject.source, self.subject.reached)[1]
end

function Explorer:search()
  local subject, maker, fruitless = self.subject, self.maker, 0
  local count, targets, pioneers, latest
  while fruitless < self:patience() and subject:can_go_on() do
    if count ~= subject.reached_count then
      count, targets, pioneers, fruitless = subject.reached_count, self:frontier(), self:pioneers(), 0
      subject.spent = subject.spent + #subject.source.tokens * 0.1
    end
    local target = maker:roll(4) > 1 and maker:any(targets)
    local base = maker:any(pioneers) or {}
    local row = target and target.row or maker:roll(#subject.source.lines)
    local from = maker:roll(5) == 1 and latest or target and maker:roll(4) > 1 and target.scene or base
    latest = maker:vary(from, row)
    local is_long = maker:roll(6) == 1
    self:play(latest, is_long and 2 or 1, nil, is_long and 4 or nil)
    fruitless = fruitless + 1
  end
end

-- More than any number in the script up to `most`, which it may be counting to.
function Explorer:beyond(most)
  local largest = 0
  for _, number in ipairs(self.hints.numbers) do
    largest = number <= most and math.max(largest, number) or largest
  end
  return math.ceil(largest) + 3
end

-- Holds each scene, and then tries others on the state that it has built up.
function Explorer:dwell(pioneers, steps, interval)
  local maker = self.maker
  for index = #pioneers, 1, -1 do
    local scene = pioneers[index]
    if self:has_reached_all() or not self.subject:can_go_on() then
      return
    end
    local trial = self:trial_for(scene)
    self:play(scene, steps, trial, interval)
    local targets = self:frontier()
    for _ = 1, math.min(#targets * 8, 24) do
      local varied = maker:vary(scene, maker:any(targets).row)
      if select(3, self:stage(varied)) == trial.key then
        self:play(varied, interval and 3 or 1, trial, interval)
      end
    end
  end
end

-- Leaves out of its scene the facts that a finding does not need, if it shows as soon as the script starts.
function Explorer:simplify(finding, shows)
  local function holds(scene)
    if self.subject.spent > self.subject.allowed then
      return false
    end
    local setup, clock = self:stage(scene)
    local trial = self.subject:open(clock.value - 1, setup)
    self:play(scene, 2, trial)
    trial:close()
    return shows(trial)
  end
  local scene = finding.where
  if type(scene) ~= "table" or self.subject.spent > self.subject.allowed then
    return
  end
  finding.is_late = not holds(scene)
  for index = finding.is_late and 0 or #scene, 1, -1 do
    local shorter = tables.copy(scene)
    table.remove(shorter, index)
    scene = holds(shorter) and shorter or scene
  end
  finding.where = scene
end

---@param subject cistern.check.Subject
---@param starts cistern.check.Fact[] of the calendar's windows
---@param usual cistern.check.Fact a time outside them
---@param now number
return function(subject, starts, usual, now)
  local found = hints.read(subject.source.tokens, subject.setup.params)
  if not (found.mentions[1] or source.unreached(subject.source, subject.reached)[1]) then
    return -- it leaves the sample to the library
  end
  local maker = scenes.maker(subject, found, starts, now)
  local self =
    setmetatable({ subject = subject, hints = found, maker = maker, usual = usual, open = {} }, Explorer)
  local longest_wait = math.min(math.max(self:beyond(LONGEST_INTERVAL) / 10, 10), LONGEST_INTERVAL)
  local ends = subject.spent + SECONDS * 1e6
  local function allow(share)
    ends = subject.failures[1] and math.min(ends, subject.spent + AFTER_FAILURE * 1e6) or ends
    subject:allow(math.min(SECONDS * share, (ends - subject.spent) / 1e6))
  end
  repeat
    allow(0.25)
    self:search()
    allow(0.1)
    self:dwell(self:pioneers(), 12, longest_wait)
    allow(0.6)
    self:dwell(self:pioneers(found.counting), self:beyond(LONGEST_COUNT))
    allow(1)
  until self:has_reached_all() or not subject:can_go_on()
  subject:allow(0.3)
  for _, failure in ipairs(tables.copy(subject.failures)) do
    self:simplify(failure, function(trial)
      return trial.failed_at == failure.key
    end)
  end
  local peak = subject.peak
  self:simplify(peak, function(trial)
    return trial.pool.max == peak.max
  end)
  for _, trial in ipairs(self.open) do
    trial:close()
  end
end
