// Calls the server's routes. The URLs are relative, because the app may be mounted under a prefix.

let key = ""; // kept in memory only

export function setKey(value) {
  key = value;
}

async function call(path, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  const message = body?.error?.message ?? `The server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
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
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer's end");
}

/** Each metric's value by its name, summed over its labels. */
export async function scrape() {
  const text = await (await call("metrics", { signal: AbortSignal.timeout(5000) })).text();
  const values = {};
  for (const [, name, value] of text.matchAll(/^([\w:]+)(?:\{.*\})? (\S+)$/gm)) {
    values[name] = (values[name] ?? 0) + Number(value);
  }
  return values;
}
