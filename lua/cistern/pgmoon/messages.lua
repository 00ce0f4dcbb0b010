-- Failures in pgmoon's words, which applications match. `last_error` keeps cistern's, which say more.
local messages = { ZERO_IN_SQL = "the SQL contains a zero byte" }

local RECEIVING = "receive_message: failed to get type: "
-- What libpq and the server say, and the option that mends it.
local TLS_ADVICE = {
  {
    "root certificate file",
    "ssl_verify needs the certificate of the server's authority: set cafile, or in nginx "
      .. "lua_ssl_trusted_certificate, to a file that this user can read",
  },
  {
    "does not match host name",
    'ssl_verify checks the name too: set host to the name in the certificate, or ssl_verify = "ca" to check '
      .. "only who signed it, as pgmoon does",
  },
  {
    "certificate verify failed",
    "the server's certificate has expired, is revoked, or is from another authority: set cafile, or in nginx "
      .. "lua_ssl_trusted_certificate, to a file that has its root",
  },
  { "requires a valid client certificate", "set cert and key to the files of a client certificate" },
}

---A server's error or notice.
---@param message string
---@param details table
---@return string
function messages.of_server(message, details)
  local position = details.position and (" (%d)"):format(details.position) or ""
  local text = message:match "^wrong number of parameters: (bind message .*)" or message
  return details.severity .. ": " .. text .. position .. (details.detail and "\n" .. details.detail or "")
end

---Why a statement or a wait for a notification failed.
---@param message string
---@param code? string
---@param details table
---@return string
function messages.of_query(message, code, details)
  if code == "connection_lost" then
    -- A gap in notifications has no outcome, and its caller must learn that it is one.
    return details.outcome and RECEIVING .. "closed" or RECEIVING .. "closed, and " .. message
  elseif details.severity then
    return messages.of_server(message, details)
  elseif code == "timeout" or message:find "^the caller waits on itself" then
    return "timeout: " .. message
  elseif code == "query_timeout" or code == "pending" then
    return RECEIVING .. "timeout"
  end
  return message == messages.ZERO_IN_SQL and "invalid null byte in query" or message
end

---Why `connect` failed.
---@param message string
---@param code? string
---@return string
function messages.of_connect(message, code)
  if code ~= "unavailable" and code ~= "timeout" then
    return message
  end
  for _, pair in ipairs(TLS_ADVICE) do
    if message:find(pair[1], 1, true) then
      return ("%s (%s)"):format(pair[2], message)
    end
  end
  return message:match "FATAL: .*"
    or message:find "server does not support SSL" and "the server does not support SSL connections"
    or message:find "Connection refused" and "connection refused"
    or (code == "timeout" or message:find "timed out" or message:find "no answer in") and "timeout"
    or message
end

return messages
