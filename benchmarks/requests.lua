-- For wrk. Sends the lines of a file in turn: each is a path to GET, or a click to POST.
local requests, sent = {}, 0

function init(args)
  for line in io.lines(args[1]) do
    local is_path = line:sub(1, 1) == "/"
    requests[#requests + 1] = is_path and wrk.format("GET", line) or wrk.format("POST", "/clicks", nil, line)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '\n{"rate": %f, "p90": %f, "p99": %f, "errors": %d}\n',
    summary.requests / summary.duration * 1e6, latency:percentile(90) / 1000, latency:percentile(99) / 1000,
    errors.status + errors.timeout + errors.read + errors.write + errors.connect
  ))
end
