-- Which of a calendar's windows need a look. The others sleep until their time, so a run costs the same with
-- thousands of them.

-- Keeps the list in falling order of `wakes`, so that the next is at its end.
local function insert(asleep, wakes, position)
  local low, high = 1, #asleep + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if wakes[asleep[middle]] > wakes[position] then
      low = middle + 1
    else
      high = middle
    end
  end
  table.insert(asleep, low, position)
end

---Returns a function that calls `look` with each window that is due, in the order of the list. `look` returns when
---that window is due next, and the function when the first of the sleeping ones is.
---@param windows cistern.Window[]
---@return fun(time: number, look: fun(w: cistern.Window): number): number
return function(windows)
  local asleep, awake, wakes, latest = {}, {}, {}, math.huge
  return function(time, look)
    if time < latest then -- the first run, a clock that was set back, or a run that was cut short
      asleep, awake = {}, {}
      for position = 1, #windows do
        awake[position] = position
      end
    end
    latest = math.huge
    while asleep[1] and wakes[asleep[#asleep]] <= time do
      awake[#awake + 1] = table.remove(asleep)
    end
    table.sort(awake)
    local due = awake
    awake = {}
    for _, position in ipairs(due) do
      wakes[position] = look(windows[position])
      if wakes[position] <= time then
        awake[#awake + 1] = position
      elseif wakes[position] < math.huge then
        insert(asleep, wakes, position)
      end
    end
    latest = time
    return wakes[asleep[#asleep]] or math.huge
  end
end
