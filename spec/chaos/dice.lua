-- Seeded chance. Each client and the faults have dice of their own, so that none depends on how far another got.

local Dice = {}
Dice.__index = Dice

local MODULUS = 2147483647

--- From 0 up to 1, or between two numbers.
function Dice:roll(low, high)
  self.state = self.state * 48271 % MODULUS
  local fraction = (self.state - 1) / (MODULUS - 1)
  return low and low + fraction * (high - low) or fraction
end

function Dice:whole(low, high)
  return math.floor(self:roll(low, high + 1))
end

function Dice:pick(list)
  return list[self:whole(1, #list)]
end

function Dice:shuffled(list)
  local deck = {}
  for i, card in ipairs(list) do
    table.insert(deck, self:whole(1, i), card)
  end
  return deck
end

--- The next of `list` from a shuffled deck, so that even a short run meets every one.
function Dice:deal(list)
  if not (self.decks[list] and self.decks[list][1]) then
    self.decks[list] = self:shuffled(list)
  end
  return table.remove(self.decks[list])
end

return function(seed, stream)
  local dice = setmetatable({ state = seed % (MODULUS - 1) + 1, decks = {} }, Dice)
  -- Each stream starts far along the sequence from the one before.
  for _ = 0, stream do
    dice.state = dice.state * 1583458 % MODULUS
    dice:roll()
  end
  return dice
end
