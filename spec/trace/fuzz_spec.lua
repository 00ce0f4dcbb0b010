local trace = require "cistern.trace"
local traces = require "spec.support.traces"

local lines, COUNTS = traces.lines, { 600, 1234, 30, 12000 }
local PIECES =
  { ",", ";", "\t", '"', "\n", "\r", ".", "-", ":", " ", "0", "9", "e9", "99999999999", "%", "\255", "" }
local JSON_VALUES = { "null", "true", "[]", "{}", "[[]]", "[1]", '{"a":1}', '"x"', '""', "-1", "1e999", "0" }
local OPTIONS =
  { {}, {}, traces.in_zone "Europe/Berlin", { sum = true, values = "counter" }, { series = "a" } }

local TEXTS = {
  lines('::1 - - [%d/%b/%Y:%H:%M:%S +0000] "GET /@ HTTP/1.1" 200 5', COUNTS),
  lines('{"msec":#.5,"uri":"/@","status":200}', COUNTS, nil, 7),
  lines("  @ [%d/%b/%Y:%H:%M", COUNTS, 1792893480),
  lines("  @ %H:%M", COUNTS),
  "host,time,rps\n" .. lines("a,%Y-%m-%d %H:%M,@", COUNTS, 1792893480) .. lines("b,#,@", COUNTS, 1792893480),
  "Date,Hour,web-a,web-b\n" .. lines("%Y%m%d,%H,@,1", COUNTS, nil, 3600) .. ",,13864,4\n",
}
local REPLIES = {
  '{"status":"success","warnings":["w"],"data":{"resultType":"matrix","result":['
    .. '{"metric":{"__name__":"x_total","a":"1"},"values":[[60,"1"],[120,"5"],[180,"9"]]},'
    .. '{"metric":{"__name__":"x_total","a":"2"},"values":[[60,"1"],[120,"2"],[180,"3"]]}]}}',
  '{"MetricDataResults":[{"Id":"a","Label":"n","Timestamps":[1794355260,1794355200],"Values":[1,2],'
    .. '"StatusCode":"Complete"}],"Messages":[{"Code":"c"}]}',
  '{"Label":"a","Datapoints":[{"Timestamp":1794355260,"Sum":1,"Unit":"Count"},{"Timestamp":1794355200,"Sum":2}]}',
}

describe("a damaged trace", function()
  local state = tonumber(os.getenv "SEED") or 1
  local function random(n)
    state = state * 16807 % 2147483647
    return state % n + 1
  end
  local function pick(list)
    return list[random(#list)]
  end

  local function try(seeds, damage)
    local accepted, rounds = 0, tonumber(os.getenv "FUZZ_ROUNDS" or 1000)
    for _ = 1, rounds do
      local text = pick(seeds)
      for _ = 1, random(3) do
        text = damage(text, random(#text))
      end
      local ok, read, message = pcall(trace.parse, text, pick(OPTIONS))
      assert(ok, text .. tostring(read))
      if read then
        accepted = accepted + 1
        assert(read.duration > 0 and read.requests >= 0 and read.requests < math.huge, text)
      else
        assert(#message > 10 and not message:find "%c", message)
      end
    end
    assert.is_true(accepted > rounds / 20)
  end

  it("is sound or refused, whatever happens to its text", function()
    try(TEXTS, function(text, at)
      return text:sub(1, at - 1) .. pick(PIECES) .. text:sub(at + random(3) - 1)
    end)
  end)

  it("is sound or refused, whatever takes the place of a value in its JSON", function()
    try(REPLIES, function(text, at)
      local from, to =
        text:find(pick { "%b[]", "%b{}", '%f[^:[,]"[^"]*"%f[,}%]]', "%f[^:[,]%d+" }, math.max(at, 2))
      return from and text:sub(1, from - 1) .. pick(JSON_VALUES) .. text:sub(to + 1) or text
    end)
  end)
end)
