-- What the modules of this folder need from C. A policy's sandbox has no cistern.core, and brings its own.
local core = require "cistern.core"

return { duration = core.duration, nearest = core.nearest, read_zone = core.read_zone }
