-- pgmoon's TLS options as libpq's. One that bears on security is honoured or refused, and never ignored.
local exceptions = require "cistern.base.exceptions"

local throw = exceptions.throw

local tls = {}

-- libpq checks the server against any file of roots that it finds, and with a weaker sslmode goes on in clear
-- text if that fails. It also looks for a client certificate, and fails in a home that it cannot read. This
-- one cannot exist.
local NO_FILE = "/dev/null/none"
local NO_TLS = { keywords = { sslmode = "disable" } }
local VERSIONS = { "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3" }
local VERSION_NUMBERS = { tlsv1 = 1, tlsv1_1 = 2, tlsv1_2 = 3, tlsv1_3 = 4 }
local ANY_VERSION = { any = true, tls = true, sslv23 = true }
local LUASEC_FILES =
  { cafile = "sslrootcert", certificate = "sslcert", key = "sslkey", password = "sslpassword" }
-- What libpq does anyway.
local LUASEC_GIVENS = {
  all = true,
  no_sslv2 = true,
  no_sslv3 = true,
  no_compression = true,
  fail_if_no_peer_cert = true,
  client_once = true,
  none = true,
}
local STRENGTH = { require = 1, ["verify-ca"] = 2, ["verify-full"] = 3 }

---@class cistern.pgmoon.Tls
---@field keywords table<string, string> libpq's
---@field optional? boolean a server that says it has no TLS is used without

local function as_list(value)
  return type(value) == "table" and value or { value }
end

local function raise_least_version(keywords, number)
  local least = keywords.ssl_min_protocol_version
  keywords.ssl_min_protocol_version = least and least > VERSIONS[number] and least or VERSIONS[number]
end

local function set_version(keywords, name, value)
  local version = tostring(value):lower():gsub("%.", "_")
  local number = VERSION_NUMBERS[version]
  if number then
    raise_least_version(keywords, number)
    keywords.ssl_max_protocol_version = VERSIONS[number]
  elseif not ANY_VERSION[version] then
    throw("%s = %s cannot be honoured: use tlsv1_2, tlsv1_3 or any", name, tostring(value))
  end
end

local function read_luasec_flags(keywords, name, flags)
  for _, flag in pairs(as_list(flags)) do
    local below = VERSION_NUMBERS[tostring(flag):match "^no_(.*)" or false]
    if flag == "peer" then
      keywords.sslmode = keywords.sslmode == "verify-full" and "verify-full" or "verify-ca"
    elseif below and below < #VERSIONS then
      -- libpq's own least version is 1.2, which must not be lowered.
      raise_least_version(keywords, math.max(below + 1, VERSION_NUMBERS.tlsv1_2))
    elseif not LUASEC_GIVENS[flag] then
      throw("luasec_opts.%s has %s, which cannot be honoured", name, tostring(flag))
    end
  end
end

local function read_luasec(keywords, options)
  if type(options) ~= "table" then
    throw "luasec_opts must be a table"
  end
  for name, value in pairs(options) do
    if LUASEC_FILES[name] and type(value) == "string" then
      keywords[LUASEC_FILES[name]] = value
    elseif name == "protocol" then
      set_version(keywords, "luasec_opts.protocol", value)
    elseif name == "verify" or name == "options" then
      read_luasec_flags(keywords, name, value)
    elseif name ~= "mode" then
      throw("luasec_opts.%s cannot be honoured: libpq has no such setting", tostring(name))
    end
  end
end

---Throws for an option that cannot be honoured.
---@param config table pgmoon's
---@return cistern.pgmoon.Tls
function tls.read(config)
  if not config.ssl then
    return NO_TLS
  elseif config.cqueues_openssl_context then
    throw "cqueues_openssl_context cannot be honoured: use ssl_verify, ssl_version, cafile, cert and key"
  end
  for _, name in ipairs { "cafile", "cert", "key" } do
    if config[name] and type(config[name]) ~= "string" then
      throw("%s must be the path of a file, not a %s", name, type(config[name]))
    end
  end
  local keywords = {
    sslmode = config.ssl_verify == "ca" and "verify-ca" or config.ssl_verify and "verify-full" or "require",
    sslrootcert = config.cafile or nil,
    sslcert = config.cert or NO_FILE,
    sslkey = config.key or nil,
    gssencmode = "disable",
  }
  if config.ssl_version then
    set_version(keywords, "ssl_version", config.ssl_version)
  end
  if config.luasec_opts then
    read_luasec(keywords, config.luasec_opts)
  end
  local optional = keywords.sslmode == "require" and not config.ssl_required
  local host = tostring(config.host)
  if not optional and (config.socket_path or host:find "^[/@]" or host:find "^unix:") then
    throw "TLS was required, but a Unix socket has none"
  end
  keywords.sslrootcert = keywords.sslmode == "require" and NO_FILE or keywords.sslrootcert
  return { keywords = keywords, optional = optional }
end

---The first of libpq's keywords in which a pool that exists already is weaker than `wanted`, or just differs.
---@param wanted cistern.pgmoon.Tls
---@param has fun(keyword: string): string
---@return string? keyword
---@return string? value that was wanted
function tls.shortfall(wanted, has)
  local mode = wanted.keywords.sslmode
  if (STRENGTH[has "sslmode"] or 0) < STRENGTH[mode] then
    return "sslmode", mode
  elseif has "tls_optional" == "true" and not wanted.optional then
    return "tls_optional", "false"
  end
  for _, keyword in ipairs { "sslrootcert", "sslcert" } do
    local value = wanted.keywords[keyword]
    if value and value ~= NO_FILE and value ~= has(keyword) then
      return keyword, value
    end
  end
  local least, its_least = wanted.keywords.ssl_min_protocol_version, has "ssl_min_protocol_version"
  if least and least > (its_least == "" and "TLSv1.2" or its_least) then
    return "ssl_min_protocol_version", least
  end
end

return tls
