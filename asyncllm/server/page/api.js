// Calls the server's routes. The URLs are relative, because the app may be served under a prefix.

let key = ""; // in memory only: a browser writes even its session storage to disk

export function setKey(value) {
  // The server compares the header's bytes with its key's UTF-8, so each byte is sent as one character.
  key = String.fromCharCode(...new TextEncoder().encode(value));
}

/** Every failure of a call. `kind` is one of those that endings.js explains to the reader. */
export class CallError extends Error {
  constructor(kind, message = "") {
    super(message);
    this.kind = kind;
  }
}

function kindOf(status, message) {
  if (status === 401) return "key";
  if (status === 413 || (status === 400 && message?.includes("maximum context length"))) return "tooLong";
  // With these statuses and no message of ours, a proxy says that the server behind it is down.
  if ([502, 503, 504].includes(status)) return message ? "unavailable" : "unreachable";
  return "other";
}

async function call(path, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new CallError("unreachable");
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message;
  throw new CallError(kindOf(response.status, message), message ?? `Status ${response.status}`);
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(model, messages, signal) {
  // Every chunk carries the usage, so that an answer that is stopped early has its token counts too.
  const streamOptions = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ model, messages, stream: true, stream_options: streamOptions });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new CallError(kindOf(chunk.error.code, chunk.error.message), chunk.error.message);
      yield chunk;
    }
  }
  throw new CallError("broken");
}

/** Each metric's value by its name, summed over its labels. */
export async function scrape() {
  const text = await (await call("metrics", { signal: AbortSignal.timeout(5000) })).text();
  const values = {};
  for (const [, name, value] of text.matchAll(/^([\w:]+)(?:\{.*\})? (\S+)$/gm)) {
    values[name] = (values[name] ?? 0) + Number(value);
  }
  if (!("vllm:num_requests_running" in values)) throw new CallError("other"); // such as a proxy's page for signing in
  return values;
}
