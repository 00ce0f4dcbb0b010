-- Finds reads of fields that no sample has in the text of the function that a script returns, so also in a branch
-- that no sample reaches. It follows only what is certain: a chain that starts at that function's argument, or at a
-- local that is given a part of it and is bound nowhere else.
local shape = require "cistern.policy.shape"
local source = require "cistern.check.source"

local is = source.is

-- The position of the argument in the `return function(s)` at the script's top level.
local function find_argument(tokens)
  local depth = 0
  for at = 1, #tokens do
    if depth == 0 and is(tokens, at, "return") then
      return is(tokens, at + 1, "function") and tokens[at + 3].type == "name" and at + 3 or nil
    end
    depth = depth + (is(tokens, at, "function", "if", "do", "repeat") and 1 or 0)
    depth = depth - (is(tokens, at, "end", "until") and 1 or 0)
  end
end

-- Whether the name at this position gets a value there, as a variable, a parameter or a field.
local function is_bound(tokens, at)
  local first, last = at, at
  while is(tokens, first - 1, ",") and tokens[first - 2].type == "name" do
    first = first - 2
  end
  while is(tokens, last + 1, ",") and tokens[last + 2] and tokens[last + 2].type == "name" do
    last = last + 2
    while is(tokens, last + 1, ".") do
      last = last + 2
    end
  end
  local opens_parameters = false
  if is(tokens, first - 1, "(") then
    local before = first - 2
    while tokens[before] and (tokens[before].type == "name" or is(tokens, before, ".", ":")) do
      before = before - 1
    end
    opens_parameters = is(tokens, before, "function")
  end
  return opens_parameters or is(tokens, first - 1, "local", "for", "function") or is(tokens, last + 1, "=")
end

-- How often each variable is bound from `from` on, and the fields that the script sets anywhere.
local function count_bindings(tokens, from)
  local variables, fields = {}, {}
  for at, token in ipairs(tokens) do
    if token.type == "string" and is(tokens, at + 1, "]") and is(tokens, at + 2, "=") then
      fields[token.text] = true
    elseif token.type == "name" and is_bound(tokens, at) then
      if is(tokens, at - 1, ".") then
        fields[token.text] = true
      elseif at >= from then
        variables[token.text] = (variables[token.text] or 0) + 1
      end
    end
  end
  return variables, fields
end

-- The key that follows a position, and where it ends. One that is computed is `true`.
local function next_key(tokens, at)
  local inner = tokens[at + 2]
  if is(tokens, at + 1, ".") then
    return inner.text, at + 2
  elseif is(tokens, at + 1, "[") and is(tokens, at + 3, "]") then
    return inner.type == "string" and inner.text or inner.type == "number" and tonumber(inner.text) or true,
      at + 3
  end
end

---@param tokens cistern.check.Token[]
---@return { line: integer, problem: string }[]
return function(tokens)
  local argument, found = find_argument(tokens), {}
  if not argument then
    return found
  end
  local variables, own_fields = count_bindings(tokens, argument)
  local known, depth = { [tokens[argument].text] = { of = shape.of.sample, depth = 0 } }, 0
  for at = argument + 1, #tokens do
    depth = depth + (is(tokens, at, "function", "if", "do", "repeat") and 1 or 0)
    if is(tokens, at, "end", "until", "else", "elseif") then
      for name, variable in pairs(known) do
        known[name] = variable.depth < depth and variable or nil
      end
      depth = depth - (is(tokens, at, "end", "until") and 1 or 0)
    end
    local name = tokens[at].type == "name" and not is(tokens, at - 1, ".", ":") and tokens[at].text
    local of, last = variables[name] == 1 and known[name] and known[name].of, at
    while type(of) == "table" and next_key(tokens, last) do
      local key
      key, last = next_key(tokens, last)
      local problem = key ~= true and not own_fields[key] and shape.misread(of, key)
      found[#found + 1] = problem and { line = tokens[last].line, problem = problem } or nil
      of = not problem and not own_fields[key] and (of.each or of.fields and of.fields[key])
    end
    local is_whole = not is(tokens, last + 1, "and", "or", "[", "(", ":", "==", "~=")
    if type(of) == "table" and is_whole and is(tokens, at - 1, "=") and is(tokens, at - 3, "local") then
      known[tokens[at - 2].text] = { of = of, depth = depth }
    end
  end
  return found
end
