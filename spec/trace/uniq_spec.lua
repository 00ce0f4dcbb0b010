local traces = require "spec.support.traces"

local START, expect, lines, refused = traces.START, traces.expect, traces.lines, traces.refused
local MINUTE = "    @ [%d/%b/%Y:%H:%M"

describe("counts from uniq -c", function()
  for format, step in pairs {
    [MINUTE] = 60,
    ["@ %d/%b/%Y:%H:%M:"] = 60,
    ["  @ %d/%b/%Y %H %M"] = 60,
    ["  @ [%d/%b/%Y:%H:%M:%S"] = 1,
    ["  @ [%d/%b/%Y:%H:%M:%S +0000]"] = 1,
    ["  @ [%d/%b/%Y:%H"] = 3600,
    ["  @ [%d/%b/%Y"] = 86400,
    ['  @ "%Y-%m-%dT%H:%M'] = 60,
    ["  @ %Y-%m-%dT%H"] = 3600,
    ["  @ #"] = 1,
    ["  @ %Y%m%d%H"] = 3600,
    ["  @ %Y%m%d%H%M"] = 60,
  } do
    it("are read from '" .. format .. "', with no traffic where a row is missing", function()
      local read =
        expect({ 123, 0, 0, 7 }, lines(format, { 123, false, false, 7 }, START, step), nil, "no traffic")
      assert.same({ START, step, true }, { read.start, read.step, read.dated })
    end)
  end

  it("are read with times of day alone, or cut to ten minutes", function()
    assert.is_false(expect({ 5, 0, 7 }, "  5 00:01\n  7 00:03\n").dated)
    assert.equal(3600, expect({ 5, 7 }, "  5 09\n  7 10\n", nil, "hours of the day").step)
    assert.equal(600, expect({ 5, 0, 7 }, "  5 [11/Nov/2026:00:1\n  7 [11/Nov/2026:00:3\n").step)
    assert.equal(60, expect({ 5 }, "  5 00:01\n").duration)
  end)

  it("take a longer step from times that were rounded down", function()
    local counts = { 1, 2, 3, 4, 5, 6, 7, 8 }
    expect(counts, lines("@ %H:%M:00", counts), nil, "multiple of 60 s")
    expect({ 5, 7, 9 }, "5 10:00\n7 11:00\n9 12:00\n", nil, "multiple of 3600 s")
    assert.equal(21, #traces.counts "5 10:00\n7 10:10\n9 10:20\n")
  end)

  it("add up a minute that comes again", function()
    expect({ 6, 9 }, "5 23:59\n2 00:00\n1 23:59\n7 00:00\n")
    expect({ 11, 22 }, lines(MINUTE, { 1, 2 }) .. lines(MINUTE, { 10, 20 }))
  end)

  it("add up the statuses or paths of a minute", function()
    expect({ 11, 22 }, lines(MINUTE .. " 200", { 10, 20 }) .. lines(MINUTE .. " 502", { 1, 2 }))
    for _, format in ipairs { "  @ S [%d/%b/%Y:%H:%M", "  @ %Y-%m-%d %H:%M S" } do
      expect(
        { 11, 22 },
        lines(format:gsub("S", "200"), { 10, 20 }) .. lines(format:gsub("S", "502"), { 1, 2 })
      )
    end
    expect({ 10, 20 }, lines(MINUTE .. ':%S +0000] "GET /a HTTP/1.1"', { 10, 20 }, nil, 1))
  end)

  it("are put in order after a sort as text, or by count", function()
    expect({ 7, 5 }, "5 [01/Dec/2026:00:00\n7 [30/Nov/2026:23:59\n")
    local counts, read = traces.counts "3 00:00\n4 00:09\n1 23:45\n2 23:59\n"
    assert.same({ 25, 1, 4, 85500 }, { #counts, counts[1], counts[25], read.start })
    counts = traces.counts "9 20:00\n8 01:00\n7 19:00\n6 02:00\n5 12:05\n"
    assert.same({ 19 * 60 + 1, 8, 9 }, { #counts, counts[1], counts[#counts] })
  end)

  it("keep a quiet day between two busy minutes", function()
    assert.equal(13 * 3600 + 60, select(2, traces.counts "5 01:00\n7 14:00\n").duration)
  end)

  it("leave out what junk lines became, unless that is much", function()
    expect(
      { 500, 700 },
      "  2 \n  1 -\n  1 [11/Nov/2026:00\n" .. lines(MINUTE, { 500, 700 }),
      nil,
      "(3, with 4 requests"
    )
    refused("line 3: not a count and a time", "5 22\n5 23\n5 59\n")
  end)

  it("are a table once awk has put the time first", function()
    expect({ 5, 7 }, lines("[%d/%b/%Y:%H:%M @", { 5, 7 }))
    expect({ 5, 7 }, lines("%Y-%m-%dT%H:%M:%SZ @", { 5, 7 }, nil, 15))
  end)
end)
