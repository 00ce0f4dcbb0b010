-- A review for a terminal, and as JSON.

local dates = require "cistern.base.dates"
local json = require "cistern.output.json"
local summary = require "cistern.review.summary"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"

local text = {}

local WIDTH, WIDEST_NAME = 100, 40
local MOST_TOLD, MOST_LISTED, MOST_KINDS, MOST_EVENTS = 5, 20, 20, 12

local function wrap(lines, label, sentence, indent)
  local wrapped = terminal.wrap(terminal.printable(sentence), WIDTH - indent)
  lines[#lines + 1] = label .. (" "):rep(indent - #label) .. (wrapped[1] or "")
  for i = 2, #wrapped do
    lines[#lines + 1] = (" "):rep(indent) .. wrapped[i]
  end
end

local function add_table(lines, margin, alignment, rows, remark)
  for _, line in ipairs(rows[2] and terminal.columns(rows, alignment, WIDEST_NAME) or {}) do
    lines[#lines + 1] = margin .. line
  end
  lines[#lines + 1] = remark and margin .. remark or nil
end

local function add_episode(lines, told, episode)
  lines[#lines + 1] = ""
  wrap(lines, "==", summary.title(episode), 3)
  wrap(lines, "", told:extent(episode), 3)
  for _, cause in ipairs(told:causes(episode)) do
    wrap(lines, "   " .. cause.label, cause.text .. (cause.doubt and " " .. cause.doubt or ""), 10)
  end
  lines[#lines + 1] = episode.kinds[1] and "" or nil
  add_table(lines, "   ", "<>", summary.victim_rows(episode))
  local events = told:event_rows(episode.events, episode)
  lines[#lines + 1] = events[2] and "" or nil
  add_table(lines, "   ", "<", events, summary.silence(episode))
end

local function add_episodes(lines, told)
  local review, listed, shown = told.review, {}, told:worst(MOST_LISTED)
  for _, episode in ipairs(review.episodes) do
    listed[#listed + 1] = shown[episode] and episode or nil
  end
  if listed[2] then
    lines[#lines + 1] = ""
    local remark = review.episode_count > MOST_TOLD
      and ("These are the worst %d. The worst %d follow, and --report and --json have more."):format(
        #listed,
        MOST_TOLD
      )
    add_table(lines, "", "<>>>><", told:episode_rows(listed), remark)
  end
  shown = told:worst(MOST_TOLD)
  for _, episode in ipairs(listed) do
    if shown[episode] then
      add_episode(lines, told, episode)
    end
  end
end

-- Those that no episode above has shown, but for the routine ones, which the facts count.
local function add_events(lines, told)
  local shown, rest, more = {}, {}, 0
  for episode in pairs((told:worst(MOST_TOLD))) do
    for _, entry in ipairs(episode.events) do
      shown[entry] = true
    end
  end
  for _, entry in ipairs(told.review.events) do
    local is_routine = entry.type == "decision"
      or entry.type == "end"
      or entry.type == "start" and not entry.is_reload
    if not shown[entry] and not is_routine then
      rest[#rest + 1], more = #rest < MOST_EVENTS and entry or nil, more + (#rest < MOST_EVENTS and 0 or 1)
    end
  end
  lines[#lines + 1] = rest[1] and (next(shown) and "\nAt other times:" or "") or nil
  add_table(lines, "", "<", told:event_rows(rest), more > 0 and "--report and --json list more." or nil)
end

---@param told cistern.review.Summary
---@return string
function text.terminal(told)
  local lines, review = {}, told.review
  wrap(lines, "", table.concat(told:verdict(), " "), 0)
  lines[#lines + 1] = ""
  wrap(lines, "Pool", review.pool, 11)
  for _, fact in ipairs(told:facts()) do
    wrap(lines, fact[1], fact[2], 11)
  end
  add_episodes(lines, told)
  lines[#lines + 1] = review.kinds[1] and (review.episodes[1] and "\nThe whole period:" or "") or nil
  add_table(
    lines,
    "",
    "<>",
    summary.kind_rows(review.kinds, review.episodes[1] and MOST_KINDS or 5, review.total)
  )
  add_events(lines, told)
  return table.concat(lines, "\n") .. "\n"
end

local function with_times(from, fields)
  local picked = tables.pick(from, fields)
  for _, name in ipairs { "time", "from", "to" } do
    picked[name] = from[name] and dates.iso(from[name])
  end
  return picked
end

local function each_with_times(list, fields)
  return tables.map(list, function(item)
    return with_times(item, fields)
  end)
end

local EVENT_FIELDS = { "type", "who", "text", "applied", "processes", "count" }

local function episode_fields(episode)
  local fields = with_times(episode, { "total", "kinds", "processes", "only", "ongoing" })
  fields.causes =
    each_with_times(episode.causes, { "cause", "subject", "share", "title", "evidence", "doubt" })
  fields.events, fields.seconds = each_with_times(episode.events, EVENT_FIELDS), episode.to - episode.from
  return fields
end

---@param summaries cistern.review.Summary[] one for each pool
---@return string
function text.json(summaries)
  local pools = tables.map(summaries, function(told)
    local review = told.review
    local fields =
      with_times(review, { "pool", "seconds", "total", "kinds", "episode_count", "processes", "notes" })
    fields.verdict, fields.episodes =
      table.concat(told:verdict(), " "), tables.map(review.episodes, episode_fields)
    fields.events, fields.gaps =
      each_with_times(review.events, EVENT_FIELDS), each_with_times(review.gaps, {})
    return fields
  end)
  return json.document(json.tidy { version = 1, pools = pools })
end

return text
