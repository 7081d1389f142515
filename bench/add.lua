-- A script for one wrk thread: sends `add` calls, validates each response, and prints one line of JSON.
--
-- wrk does not correlate responses with requests, so the script uses the JSON-RPC id that the server echoes.
-- HTTP+JSON has no request id, so the context id is used there.
-- The script measures latency itself, so that the warm-up and the measurement share connections without a pause.

local ffi = require("ffi")
ffi.cdef([[
  struct bench_time { long seconds, nanoseconds; };
  int clock_gettime(int clock, struct bench_time *time);
]])

local timespec = ffi.new("struct bench_time")
local body_template, key_template, state_pattern, completed_state, sum_pattern
local clock_id, start_time, end_time, thread
local request_count, pending_calls = 0, {}

-- These are global because done() can read only the globals of a thread.
latencies, invalid_count, first_error = {}, 0, ""

local function get_time()
  ffi.C.clock_gettime(clock_id, timespec)
  return tonumber(timespec.seconds) + tonumber(timespec.nanoseconds) / 1e9
end

function setup(new_thread)
  thread = new_thread
end

function init(args)
  body_template, key_template, state_pattern, completed_state, sum_pattern = unpack(args, 1, 5)
  clock_id = tonumber(args[6])
  start_time = get_time() + tonumber(args[7])
  end_time = start_time + tonumber(args[8])
end

function request()
  request_count = request_count + 1
  local a, b = request_count, 2 * request_count + 1000 -- each call has a unique sum
  pending_calls[request_count] = { sum = a + b, sent_at = get_time() }
  local values = { sequence = request_count, a = a, b = b }
  if key_template ~= "" then wrk.headers["Idempotency-Key"] = key_template:gsub("%$(%l+)", values) end
  return wrk.format("POST", nil, nil, (body_template:gsub("%$(%l+)", values)))
end

local function find_error(status, body, call)
  if status ~= 200 then return "HTTP " .. status end
  if not call then return "the id matches no pending call" end
  if body:match(state_pattern) ~= completed_state then return "the task is not completed" end
  if tonumber(body:match(sum_pattern) or "") ~= call.sum then
    return "the sum is not " .. call.sum
  end
end

function response(status, _, body)
  local received_at = get_time()
  local id = tonumber(body:match('"call%-(%d+)"') or 0)
  local call = pending_calls[id]
  pending_calls[id] = nil
  local reason = find_error(status, body, call)
  if reason then
    invalid_count = invalid_count + 1
    if invalid_count == 1 then first_error = reason .. ": " .. body:sub(1, 1000) end
  elseif received_at >= start_time and received_at < end_time then
    latencies[#latencies + 1] = math.floor((received_at - call.sent_at) * 1e6)
  end
end

function done(summary)
  local errors = summary.errors
  io.stderr:write(thread:get("first_error"))
  print(('{"invalid_count":%d,"socket_errors":%d,"latencies_us":[%s]}'):format(
    thread:get("invalid_count"),
    errors.connect + errors.read + errors.write + errors.timeout,
    table.concat(thread:get("latencies"), ",")
  ))
end
