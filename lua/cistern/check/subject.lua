-- The script that is being checked. It runs copies of it in the sandbox, each on a stand-in for a pool, and gathers
-- what they all show: the rows that ran, the failures, and what the script looked for.
--
-- Effort is counted in work done, never by the clock, so that a check gives the same answer each time.
local core = require "cistern.core"
local hints = require "cistern.check.hints"
local literal = require "cistern.policy.literal"
local refusals = require "cistern.policy.refusals"
local tables = require "cistern.base.tables"
local testing = require "cistern.policy.testing"

-- About the microseconds that each takes.
local COST = {
  load = 800,
  library = 4000,
  text_byte = 0.05,
  call = 120,
  sample_byte = 0.25,
  instruction = 0.03,
  stuck = 1e6,
}
local MOST_FAILURES, MOST_LOGGED = 10, 10

-- These do not depend on the values that a script was given, so they count even where those are a guess.
local CERTAIN =
  { "no sample has", "cannot set", "unknown key", "attempt to call", "it sets %a+, and the pool" }
local ADVICE = {
  ["has no budget"] = "; if it has one, give --budget",
  ["has no `workers`"] = "; if it has, give --workers",
  ["no integer representation"] = "; LuaJIT would drop the fraction, and math.floor suits both",
  ["field 'fleet'"] = "; s.fleet is nil without --budget",
  ["field 'workers'"] = "; s.workers is nil without --workers",
}

---@class cistern.check.Setup a pool's configuration
---@field min? integer
---@field max? integer
---@field limit? integer
---@field params table
---@field budget? integer
---@field workers? integer
---@field clients? table
---@field is_supposed? boolean it is not the one that was given, so its sizes do not count
---@field is_guess? boolean and the script may not be meant for it

---@class cistern.check.Failure
---@field where string|cistern.check.Scene a situation's name, or a scene
---@field problem string
---@field key string the same for failures of one cause

---@class cistern.check.Subject
---@field path string
---@field source cistern.check.Source
---@field setup cistern.check.Setup as given
---@field processes? integer
---@field spent number
---@field reached table<integer, cistern.check.Scene> for each row that has run, the first scene that got there
---@field reached_count integer
---@field failures cistern.check.Failure[]
---@field sought { name: string[], param: string[], time: string[] }
---@field log string[]
---@field peak { connections: integer, max?: integer, where?: string|cistern.check.Scene } the most that all processes may open
---@field asked integer the largest `max` in a decision
---@field private known table<string, true>
local Subject = {}
Subject.__index = Subject

---@class cistern.check.Trial one copy of the script
---@field subject cistern.check.Subject
---@field setup cistern.check.Setup
---@field script? cistern.core.Script
---@field pool cistern.TestPool
---@field problem? string why it did not load
---@field failed_at? string the key of a failure in its latest runs
---@field key? string for whoever keeps it
local Trial = {}
Trial.__index = Trial

---Whether this is the first time that it is told so.
---@param key string
---@return boolean
function Subject:is_news(key)
  local is_new = not self.known[key]
  self.known[key] = true
  return is_new
end

---Adds the flag that would put a failure right, if there is one.
---@param problem string
---@return string
function Subject.advise(problem)
  for pattern, advice in pairs(ADVICE) do
    if problem:find(pattern) then
      return problem .. advice
    end
  end
  return problem
end

---Records a failure, unless its line or its cause has one.
---@param where string|cistern.check.Scene
---@param problem string
---@param line? integer
---@return string key
function Subject:fail(where, problem, line)
  local text = ("%s%s: %s"):format(self.path, line and ":" .. line or "", problem)
  local key = (line or "") .. problem:gsub("%d+", ""):gsub('"[^"]*":', "")
  local is_misread = problem:find "^no sample has"
  if (is_misread or not self.known["misread " .. (line or "")]) and self:is_news(key) then
    self.failures[#self.failures + 1] = #self.failures < MOST_FAILURES
        and { where = where, problem = Subject.advise(text), key = key }
      or nil
  end
  self.known["misread " .. (line or "")] = is_misread and true or self.known["misread " .. (line or "")]
  return key
end

---A stand-in for the pool, whose policy is this function.
---@param time number
---@param setup? cistern.check.Setup
---@param policy? cistern.Policy
---@return cistern.TestPool
function Subject:pool(time, setup, policy)
  setup = setup or self.setup
  local options = tables.merge(tables.pick(setup, { "min", "max", "limit", "params" }), { time = time })
  local pool = assert(testing.pool(policy or function() end, options))
  pool.configured.budget = setup.budget and { total = setup.budget }
  pool.configured.workers = setup.workers and { min = 0, max = setup.workers }
  pool.configured.clients, pool.settings.budget = setup.clients, pool.configured.budget
  return pool
end

---@param time number
---@param setup? cistern.check.Setup
---@return cistern.check.Trial
function Subject:open(time, setup)
  local trial = setmetatable({ subject = self, setup = setup or self.setup }, Trial)
  trial.pool = self:pool(time, setup, function(s)
    return trial:consult(s)
  end)
  trial.script, trial.problem = core.probe_policy(self.path, self.source.text, time)
  local text = self.source.text
  self.spent = self.spent
    + COST.load
    + #text * COST.text_byte
    + (text:find("require", 1, true) and COST.library or 0)
  return trial
end

---Asks the probe in the sandbox, and returns the words of each line of its answer.
---@param question string
---@param number? integer
---@return string[][]
function Trial:ask(question, number)
  local lines = {}
  for line in (self.script and self.script:ask(question, self.pool.time, number) or ""):gmatch "[^\n]+" do
    local words = {}
    for word in (line .. "\t"):gmatch "(.-)\t" do
      words[#words + 1] = word
    end
    lines[#lines + 1] = words
  end
  self.subject.spent = self.subject.spent + COST.call
  return lines
end

---@package
function Trial:consult(s)
  s.failed, self.has_failed = s.failed or self.has_failed or false, true
  local subject, sample = self.subject, assert(literal(s, "the sample"))
  subject.spent = subject.spent + COST.call + #sample * COST.sample_byte
  local decision, log = assert(self.script, self.problem):try(sample, s.time)
  if decision == nil then
    error(log, 0)
  end
  for _, line in ipairs(self.is_quiet and {} or log) do
    subject.log[#subject.log + 1] = #subject.log < MOST_LOGGED and subject:is_news("log " .. line) and line
      or nil
  end
  if decision then
    local pool = self.pool
    local max = decision.max or math.max(pool.max, decision.min or 0)
    local refusal = refusals.of(
      tables.merge(decision, { max = max, clients = decision.clients or pool.settings.clients }),
      pool.configured
    )
    if refusal then
      error("bad decision: " .. refusal, 0)
    end
  end
  self.has_failed = false
  return decision or nil
end

-- Takes in what the latest runs did. Returns the line that ran last.
---@private
function Trial:gather(where, scene)
  local subject = self.subject
  local rows, instructions, latest
  if self.script then -- first, since a question would start afresh a script that ran out of memory
    rows, instructions, latest = self.script:coverage()
  end
  for _, words in ipairs(self:ask "news") do
    local list = subject.sought[words[1]]
    if words[1] == "misread" then
      self.failed_at = subject:fail(where, words[3], subject.source.lines[tonumber(words[2])])
    elseif list and subject:is_news(words[1] .. " " .. words[2]) then
      list[#list + 1] = words[2]
    end
  end
  subject.spent = subject.spent + (instructions and instructions * COST.instruction or COST.stuck)
  for _, row in ipairs(rows or {}) do
    if not subject.reached[row] then
      subject.reached[row], subject.reached_count = scene, subject.reached_count + 1
    end
  end
  return subject.source.lines[latest]
end

-- An operator may turn any switch on the night. Other values of parameters are a guess, and so is a switch that may
-- be meant to come with one.
---@private
function Trial:is_guess()
  local subject, is_changed = self.subject, false
  local given, tokens = subject.setup.params, subject.source.tokens
  for name, value in pairs(self.setup.params) do
    is_changed = is_changed or value ~= given[name]
    if value ~= given[name] and type(given[name]) ~= "boolean" and hints.use_of(tokens, name) ~= "switch" then
      return true
    end
  end
  for _, name in ipairs(is_changed and subject.sought.param or {}) do
    if hints.use_of(tokens, name) == "value" then
      return true
    end
  end
  return self.setup.is_guess
end

---@private
function Trial:note_failure(where, message, latest)
  local subject, line = self.subject, latest
  if message:sub(1, #subject.path + 1) == subject.path .. ":" then
    local row, rest = message:match("^:(%d*):? (.*)", #subject.path + 1)
    message, line = rest or message, subject.source.lines[tonumber(row)] or latest
  end
  local counts = not self:is_guess()
  for _, pattern in ipairs(CERTAIN) do
    counts = counts or message:find(pattern) ~= nil
  end
  local key = counts and subject:fail(where, message, line) or nil
  self.failed_at = self.failed_at or key
end

---@private
function Trial:note_sizes(where, decision)
  local subject, pool = self.subject, self.pool
  local budget = pool.settings.budget and pool.settings.budget.total
  local connections = math.min(pool.max * (subject.processes or 1), budget or math.huge)
  if connections > subject.peak.connections then
    subject.peak = { connections = connections, max = pool.max, where = where }
  end
  subject.asked = math.max(subject.asked, decision and decision.max or 0)
end

---Runs the script on some samples, until one fails.
---@param where string|cistern.check.Scene what to call them
---@param scene cistern.check.Scene by which to come back to any row that they are the first to reach
---@param steps integer
---@param figures fun(pool: cistern.TestPool): table
---@return boolean ok
function Trial:run(where, scene, steps, figures)
  local ok, result = true, nil
  self.failed_at, self.is_quiet = nil, type(where) ~= "string"
  for step = 1, steps do
    local given = figures(self.pool)
    ok, result = pcall(self.pool.step, self.pool, given)
    if not ok then
      break
    end
    self.was_overridden = self.was_overridden or given.overridden -- a script may build on an operator's size
    if not (self.setup.is_supposed or self.was_overridden) then
      self:note_sizes(where, result)
    end
    if step < steps and step % 8 == 1 then -- a slow script must not go far past its allowance
      self:gather(where, scene)
      if self.subject.spent > self.subject.allowed then
        break
      end
    end
  end
  self.pool.decisions = {}
  local latest = self:gather(where, scene)
  if not ok then
    self:note_failure(where, tostring(result), latest)
  end
  return ok and not self.failed_at
end

---Runs the script once, and takes no notice of what it does.
function Trial:run_unseen()
  self.is_quiet = true
  pcall(self.pool.step, self.pool)
end

function Trial:close()
  if self.script then
    self.script:close()
  end
end

---Allows about this many seconds of work from now on.
---@param seconds number
function Subject:allow(seconds)
  self.allowed = self.spent + seconds * 1e6
end

---@return boolean
function Subject:can_go_on()
  return self.spent < self.allowed and #self.failures < MOST_FAILURES
end

---@param path string
---@param source cistern.check.Source
---@param setup cistern.check.Setup
---@param processes? integer
---@return cistern.check.Subject
return function(path, source, setup, processes)
  return setmetatable({
    path = path,
    source = source,
    setup = setup,
    processes = processes,
    spent = 0,
    allowed = 0,
    reached = {},
    reached_count = 0,
    failures = {},
    sought = { name = {}, param = {}, time = {} },
    log = {},
    peak = { connections = 0 },
    asked = 0,
    known = {},
  }, Subject)
end
