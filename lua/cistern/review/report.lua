-- The HTML page of a review.

local figures = require "cistern.output.figures"
local html = require "cistern.html"
local page = require "cistern.html.page"
local plot = require "cistern.html.plot"
local summary = require "cistern.review.summary"
local words = require "cistern.review.words"

local escape = html.escape

local report = {}

local MOST_TOLD, MOST_KINDS, MOST_MARKS = 20, 50, 240
local COLUMNS = "Refused: timed out waiting for a connection, or turned away. Failed: statements that ended in an error. "
  .. "Waits are of the calls that got a connection, and a hold is how long they kept it."

local function figures_of(line)
  local function series(name, field, color, style)
    return { name = name, color = color, style = style, points = line:points(field) }
  end
  return {
    {
      title = "Refused and failed, a second",
      series = { series("refused", "refused", "red", "main"), series("failed", "failed", "orange") },
    },
    {
      title = "Longest wait",
      series = { series("wait", "wait", "violet") },
      format = figures.duration,
      log_from = 0.001,
    },
    { title = "Calls a second", series = { series("calls", "calls", "faint", "area") } },
    {
      title = "Connections",
      series = {
        series("in use", "busy", "blue", "area"),
        series("open", "open", "green"),
        series("max", "max", "faint", "dashed"),
      },
    },
  }
end

-- Events that would overlap share a mark.
local function marks_of(told, line, events)
  local marks, last_place = {}, nil
  for _, entry in ipairs(events) do
    local x = (entry.time - line.first) / line:duration()
    local place = math.floor(x * MOST_MARKS)
    if x >= 0 and x <= 1 and place ~= last_place and (entry.who == "policy" or entry.who == "operator") then
      local label = ("%s %s: %s"):format(told:clock(entry.time), entry.who, told:event_text(entry))
      marks[#marks + 1], last_place = { x = x, label = label }, place
    end
  end
  return marks
end

local function plots(told, line, episodes, events)
  local bands, parts, list = {}, {}, figures_of(line)
  for i, episode in ipairs(episodes) do
    bands[i] = {
      from = (episode.from - line.first) / line:duration(),
      to = (episode.to - line.first) / line:duration(),
    }
  end
  list[#list].marks = marks_of(told, line, events)
  for i, figure in ipairs(list) do
    figure.ticks, figure.bands = plot.time_ticks(line.first, line:duration(), told.zone), bands
    figure.format, figure.max_steps = figure.format or figures.number, 4
    parts[i] = plot.html(figure)
  end
  return table.concat(parts, "\n")
end

local function table_of(class, rows, remark)
  return (rows[2] and page.table(rows, class) or "") .. (remark and page.paragraph(remark, "hint") or "")
end

local function episode_html(told, episode, id)
  local parts = {
    ('<section class="episode" id="%s">'):format(id),
    page.heading(summary.title(episode), told:extent(episode)),
  }
  for _, cause in ipairs(told:causes(episode)) do
    parts[#parts + 1] = ("<p><b>%s.</b> %s</p>"):format(cause.label, escape(cause.text))
    parts[#parts + 1] = cause.doubt and page.paragraph(cause.doubt, "doubt") or nil
  end
  parts[#parts + 1] = table_of("kinds", summary.victim_rows(episode))
  if episode.timeline then
    parts[#parts + 1] = ('<div class="pair">%s</div>'):format(
      plots(told, episode.timeline, { episode }, episode.events)
    )
  end
  parts[#parts + 1] =
    table_of("events log", told:event_rows(episode.events, episode), summary.silence(episode))
  return table.concat(parts, "\n") .. "</section>"
end

local function add_overview(parts, told)
  local line = told.review.timeline
  local hint = (told.review.episodes[1] and "Red bands are episodes. " or "")
    .. "Ticks above the connections are what the policy and the operators did."
    .. (line.step > 1 and (" A point is the highest second of %s."):format(words.period(line.step)) or "")
  parts[#parts + 1] = page.heading("The whole period", hint)
  parts[#parts + 1] = ('<div class="overview">%s</div>'):format(
    plots(told, line, told.review.episodes, told.review.events)
  )
end

local function add_pool(parts, told, prefix)
  local review, verdict = told.review, told:verdict()
  local shown, links, sections = told:worst(MOST_TOLD), {}, {}
  parts[#parts + 1] = ('<div class="%s">%s%s</div>'):format(
    review.episodes[1] and "missed" or "met",
    page.paragraph(verdict[1], "lead"),
    page.paragraph(table.concat(verdict, " ", 2), "verdict")
  )
  parts[#parts + 1] = page.facts(told:facts())
  if not review.from then
    return
  end
  for i, episode in ipairs(review.episodes) do
    if shown[episode] then
      links[i + 1] = ("%s-%d"):format(prefix, i)
      sections[#sections + 1] = episode_html(told, episode, links[i + 1])
    end
  end
  if review.episodes[2] then
    local hint = review.episode_count > MOST_TOLD
      and ("The worst %d are listed, and the worst %d told in full below."):format(
        #review.episodes,
        MOST_TOLD
      )
    parts[#parts + 1] = page.heading("Episodes", hint or "Each is told in full below.")
    parts[#parts + 1] = page.table(told:episode_rows(review.episodes), "events", links)
  end
  local only = not review.episodes[2] and review.episodes[1] and review.episodes[1].timeline
  if not only or only:duration() < review.timeline:duration() then
    add_overview(parts, told)
  end
  parts[#parts + 1] = table.concat(sections, "\n")
  if review.kinds[1] then
    parts[#parts + 1] = page.heading("Totals by kind", COLUMNS)
    parts[#parts + 1] = table_of(
      review.kinds[2] and "kinds figures" or "kinds",
      summary.kind_rows(review.kinds, MOST_KINDS, review.total)
    )
  end
  local all = 0
  for _, count in pairs(review.event_counts) do
    all = all + count
  end
  if all > 0 then
    local hint = all > #review.events
      and ("A sample of the %s, in which rare ones are all kept."):format(figures.count(all))
    parts[#parts + 1] = page.heading("Events", hint or "The same event in several processes is one row.")
    parts[#parts + 1] = table_of("events log", told:event_rows(review.events))
  end
end

---@param summaries cistern.review.Summary[] one for each pool
---@return string html
function report.html(summaries)
  local parts = {}
  for i, told in ipairs(summaries) do
    parts[#parts + 1] = summaries[2] and ('<h1 class="pool">Pool %s</h1>'):format(escape(told.review.pool))
      or nil
    add_pool(parts, told, "episode-" .. i)
  end
  local subject = summaries[2] and ("%d pools"):format(#summaries)
    or ("the pool '%s'"):format(summaries[1].review.pool)
  return page.document("Review of " .. subject, parts, html.read "review/report.css")
end

return report
