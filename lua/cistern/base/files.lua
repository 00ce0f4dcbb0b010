-- Whole files, with messages that name them.
local files = {}

---@param path string
---@param most? integer the bytes to read; by default, all
---@param what? string such as "the trace", for a message
---@param opened? file* to read in place of the path
---@return string? text
---@return string? message
function files.read(path, most, what, opened)
  local file, message = opened, nil
  if not opened then
    file, message = io.open(path, "rb")
  end
  if not file then
    return nil, ("cannot read %s%s"):format(what and what .. " " or "", message)
  end
  local text, failure = file:read(most or "*a")
  if not opened then
    file:close()
  end
  return not failure and (text or "") or nil, failure and ("%s: %s"):format(path, failure)
end

---Finds out before a long run whether its result can be written, and leaves the file as it was.
---@param path string
---@param inputs string[] paths that it must not replace
---@return boolean? ok
---@return string? message
function files.check_writable(path, inputs)
  for _, input in ipairs(inputs) do
    if path == input then
      return nil, ("will not write over %s, which is an input"):format(path)
    end
  end
  local existing = io.open(path)
  local file, message = io.open(path, "ab")
  if file then
    file:close()
  end
  if existing then
    existing:close()
  elseif file then
    os.remove(path)
  end
  return file and true, message and "cannot write " .. message
end

---@param path string
---@param text string
---@return boolean? ok
---@return string? message
function files.write(path, text)
  local file, message = io.open(path, "wb")
  if not file then
    return nil, "cannot write " .. message
  end
  local written, cause = file:write(text)
  local closed, late_cause = file:close()
  if not (written and closed) then
    return nil, ("cannot write %s: %s"):format(path, cause or late_cause)
  end
  return true
end

return files
