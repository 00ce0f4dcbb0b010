-- A review's sentences and tables, which the terminal and the page share.

local dates = require "cistern.base.dates"
local figures = require "cistern.output.figures"
local tables = require "cistern.base.tables"
local words = require "cistern.review.words"

local count, duration = figures.counted, figures.duration

local summary = {}

local MOST_KINDS = 6 -- of an episode

---A review, and the zone that it is told in.
---@class cistern.review.Summary
---@field review cistern.Review
---@field zone cistern.Zone
local Summary = {}
Summary.__index = Summary

---@param review cistern.Review
---@param zone cistern.Zone
---@return cistern.review.Summary
function summary.new(review, zone)
  return setmetatable({ review = review, zone = zone }, Summary)
end

---With the day, unless it is that of `beside`, or else of the whole review.
---@param time number
---@param beside? number
---@return string
function Summary:clock(time, beside)
  local function day(of)
    return math.floor(self.zone:to_wall(of) / dates.DAY)
  end
  local is_plain = day(time) == day(beside or self.review.from)
    and day(time) == day(beside or self.review.to - 1)
  return dates.format(self.zone:to_wall(time), is_plain and "%H:%M:%S" or "%b %d %H:%M:%S")
end

---@param period { from: number, to: number }
---@return string
function Summary:span(period)
  local from, to = period.from, period.to
  return to == from and self:clock(from)
    or ("%s to %s (%s)"):format(self:clock(from), self:clock(to, from), words.period(to - from))
end

local function share_of(part, sums)
  return words.percent(part / math.max(sums.calls, part))
end

local function harm(sums)
  local parts = {}
  for _, part in ipairs { { sums.refused, "refused" }, { sums.failed, "failed" } } do
    if part[1] >= 0.5 then
      parts[#parts + 1] = ("%s %s (%s)"):format(figures.count(part[1]), part[2], share_of(part[1], sums))
    end
  end
  return parts[1] and words.list(parts) or "none refused or failed"
end

local function outcome(sums)
  local wait = sums.longest_wait >= 0.001
    and ("; those served waited up to %s"):format(duration(sums.longest_wait))
  return ("%s, with %s%s."):format(count(sums.calls, "call"), harm(sums), wait or "")
end

---@param episode cistern.review.Episode
---@return string
function summary.title(episode)
  local only = episode.only and episode.causes[1].cause ~= "dead" and episode.causes[1].cause ~= "frozen"
  return episode.causes[1].title
    .. (only and (", in %d of %d processes"):format(#episode.only, episode.processes) or "")
end

---@param most integer
---@return table<cistern.review.Episode, true> episodes those with the most victims
---@return cistern.review.Episode? worst
function Summary:worst(most)
  local sorted, chosen = tables.copy(self.review.episodes), {}
  table.sort(sorted, function(a, b)
    return a.severity > b.severity or a.severity == b.severity and a.from < b.from
  end)
  for i = 1, math.min(most, #sorted) do
    chosen[sorted[i]] = true
  end
  return chosen, sorted[1]
end

---@return string[] sentences
function Summary:verdict()
  local review, _, worst = self.review, self:worst(1)
  if not review.from then
    return { "Nothing was recorded in this period." }
  elseif not worst then
    local lead = review.total.calls == 0 and "The pool had no callers in %s."
      or "No trouble for callers in %s."
    return {
      lead:format(words.period(review.seconds)),
      review.total.calls > 0 and outcome(review.total) or nil,
    }
  end
  local lead = ("Callers suffered %s%s."):format(
    review.episode_count == 1 and "once" or count(review.episode_count, "time"),
    review.episode_seconds > 0
        and (", for %s of %s"):format(words.period(review.episode_seconds), words.period(review.seconds))
      or ""
  )
  local title = summary.title(worst):gsub("^%u", string.lower)
  local cause = ("%s %s: %s."):format(
    review.episode_count == 1 and "At" or "The worst was at",
    self:clock(worst.causes[1].from),
    title
  )
  return { lead, cause, "In all there were " .. outcome(review.total) }
end

local function processes_text(processes)
  local parts = { ("%d on %s"):format(processes.count, count(processes.hosts, "host")) }
  parts[#parts + 1] = processes.at_once < processes.count and ("at most %d at once"):format(processes.at_once)
    or nil
  parts[#parts + 1] = processes.reloads > 0
      and count(processes.reloads, "reload or restart", "reloads or restarts")
    or nil
  parts[#parts + 1] = processes.died > 0 and ("%d ended without closing"):format(processes.died) or nil
  parts[#parts + 1] = processes.unclosed > 0
      and ("%d not closed at the end: still running, or killed"):format(processes.unclosed)
    or nil
  return table.concat(parts, "; ")
end

local function counted(counts, nouns)
  local parts = {}
  for _, noun in ipairs(nouns) do
    parts[#parts + 1] = counts[noun[1]] and count(counts[noun[1]], noun[2], noun[3]) or nil
  end
  return parts[1] and table.concat(parts, ", ")
end

local function policy_names(events)
  local names = {}
  for _, entry in ipairs(events) do
    if entry.file then
      names[entry.file] = true
    end
  end
  return next(names) and words.list(tables.keys(names)) .. ": " or ""
end

---@return string[][] pairs of a label and a text
function Summary:facts()
  local review, facts = self.review, {}
  local function add(label, text)
    facts[#facts + 1] = text and { label, text } or nil
  end
  if review.from then
    local from, to = self.zone:to_wall(review.from), self.zone:to_wall(review.to)
    local counts, format = review.event_counts, "%Y-%m-%d %H:%M:%S"
    local is_one_day = math.floor(from / dates.DAY) == math.floor(to / dates.DAY)
    local ends = dates.format(to, is_one_day and "%H:%M:%S" or format)
    add("Period", ("%s to %s, %s"):format(dates.format(from, format), ends, self.zone.name))
    add("Processes", processes_text(review.processes))
    local runs = counted(counts, {
      { "policy", "load" },
      { "decision", "decision" },
      { "dry_run", "decision in a dry run", "decisions in a dry run" },
      { "policy_error", "error" },
    })
    add("Policy", runs and policy_names(review.events) .. runs or "none")
    add(
      "Operators",
      counted(counts, { { "action", "action" }, { "settings", "change of settings", "changes of settings" } })
    )
    add("Also", counted(counts, { { "down", "outage" }, { "leak", "report of leaks", "reports of leaks" } }))
  end
  if review.gap_count > 0 then
    local spans = tables.map(review.gaps, function(gap)
      return self:span(gap)
    end)
    add(
      "Gaps",
      ("nothing was recorded for %s: %s"):format(
        words.period(review.to - review.from - review.seconds),
        words.list(spans)
      )
    )
  end
  for _, note in ipairs(review.notes) do
    add("Note", note)
  end
  return facts
end

local function kind_row(name, sums)
  local function part(value)
    return value >= 0.5 and ("%s (%s)"):format(figures.count(value), share_of(value, sums)) or "0"
  end
  local function mean(seconds)
    return sums.finished > 0 and duration(seconds / sums.finished) or "-"
  end
  -- stylua: ignore
  return {
    name, figures.count(sums.calls), part(sums.refused), part(sums.failed), mean(sums.wait_seconds),
    duration(sums.longest_wait), mean(sums.hold_seconds),
  }
end

---@param kinds cistern.review.Sums[]
---@param most integer
---@param total? cistern.review.Sums
---@return string[][] rows the first is the header
---@return string? remark on those that are left out
function summary.kind_rows(kinds, most, total)
  local rows = { { "Kind", "Calls", "Refused", "Failed", "Mean wait", "Longest wait", "Mean hold" } }
  rows[2] = total and #kinds > 1 and kind_row("All", total) or nil
  for i = 1, math.min(#kinds, most) do
    rows[#rows + 1] = kind_row(kinds[i].name, kinds[i])
  end
  return rows,
    #kinds > most and ("And %s, which --json lists."):format(count(#kinds - most, "more kind")) or nil
end

---@param episode cistern.review.Episode
---@return string[][] rows
---@return string? remark
function summary.victim_rows(episode)
  return summary.kind_rows(episode.kinds, MOST_KINDS)
end

---When it was, and how bad.
---@param episode cistern.review.Episode
---@return string
function Summary:extent(episode)
  local parts =
    { self:span(episode) .. (episode.ongoing and ", and not over when the recording ends." or ".") }
  parts[#parts + 1] = episode.total.calls > 0
      and ("%s had %s"):format(
        #episode.kinds == 1 and words.name(episode.kinds[1].name)
          or ("The %d kinds that suffered"):format(#episode.kinds),
        outcome(episode.total)
      )
    or nil
  parts[#parts + 1] = episode.only and ("It was in %s."):format(words.list(episode.only)) or nil
  return table.concat(parts, " ")
end

---@param episode cistern.review.Episode
---@return { label: string, text: string, doubt?: string }[]
function Summary:causes(episode)
  local list = {}
  for i, cause in ipairs(episode.causes) do
    local is_part = episode.causes[2] or cause.from > episode.from + 2
    local when = is_part and ("%s, %s. "):format(cause.title, self:span(cause)) or ""
    list[i] = { label = i == 1 and "Cause" or "Also", text = when .. cause.evidence, doubt = cause.doubt }
  end
  return list
end

---@param episodes cistern.review.Episode[]
---@return string[][] rows one for each of the review's, after the header
function Summary:episode_rows(episodes)
  local rows = { { "Start", "Lasted", "Refused", "Failed", "Longest wait", "Cause" } }
  for i, episode in ipairs(episodes) do
    local total = episode.total
    -- stylua: ignore
    rows[i + 1] = episode.to == episode.from and { self:clock(episode.from), "", "", "", "", summary.title(episode) } or {
      self:clock(episode.from), words.period(episode.to - episode.from), figures.count(total.refused),
      figures.count(total.failed), duration(total.longest_wait), summary.title(episode),
    }
  end
  return rows
end

---@param entry cistern.review.Entry
---@return string
function Summary:event_text(entry)
  local remarks = {}
  remarks[#remarks + 1] = entry.applied ~= nil and (entry.applied and "applied" or "not applied: overridden")
    or nil
  remarks[#remarks + 1] = entry.count > entry.processes and count(entry.count, "time") or nil
  remarks[#remarks + 1] = self.review.processes.count > 1 and count(entry.processes, "process", "processes")
    or nil
  return entry.text .. (remarks[1] and (" [%s]"):format(table.concat(remarks, ", ")) or "")
end

---@param events cistern.review.Entry[]
---@param episode? cistern.review.Episode adds whether each came before it
---@return string[][] rows
function Summary:event_rows(events, episode)
  local rows = { { "Time", "Who", "What" } }
  for _, entry in ipairs(events) do
    local time = self:clock(entry.time)
    if episode then
      time = time
        .. (entry.time < episode.from and " before" or entry.time < episode.to and " during" or " after")
    end
    local is_old = episode
      and entry.time < episode.from - 60
      and (entry.type == "start" or entry.type == "policy")
    local is_routine = is_old and not entry.is_reload
      or episode and entry.type == "end" and entry.time >= self.review.to - 2
    rows[#rows + 1] = not is_routine and { time, entry.who, self:event_text(entry) } or nil
  end
  return rows
end

---@param episode cistern.review.Episode
---@return string? remark on what its events do not show
function summary.silence(episode)
  for _, entry in ipairs(episode.events) do
    if
      (entry.who == "policy" or entry.who == "operator")
      and entry.type ~= "dry_run"
      and entry.time >= episode.from
      and entry.time < episode.to
    then
      return episode.events_left_out > 0 and ("And %s."):format(count(episode.events_left_out, "later event"))
        or nil
    end
  end
  return episode.to > episode.from and "No policy or operator acted while it lasted." or nil
end

return summary
