-- Reading Prometheus's text format, and having promtool judge it.

local assert = require "luassert"
local process = require "spec.support.process"

local metrics = {}

--- The samples by their name and labels, without the prefix `cistern_`.
function metrics.parse(text)
  local samples = {}
  for series, value in ("\n" .. text):gmatch "\ncistern_([^\n]+) ([^ \n]+)" do
    assert.is_nil(samples[series], series)
    samples[series] = tonumber(value)
  end
  return samples
end

function metrics.check(text)
  assert.is_not_nil(next(metrics.parse(text)))
  local result = process.run { "promtool", "check", "metrics", input = text, merge = true }
  assert.same({ 0, "" }, { result.status, result.output })
end

return metrics
