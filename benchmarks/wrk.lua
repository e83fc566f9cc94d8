-- wrk URL -- FILE: posts the file, and prints one line of JSON.
function init(arguments)
  wrk.method = "POST"
  wrk.body = assert(io.open(arguments[1], "rb")):read("*a")
end

function done(summary)
  local errors = summary.errors
  print(string.format('{"requests": %d, "microseconds": %d, "errors": %d}', summary.requests, summary.duration,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
