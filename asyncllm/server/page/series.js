// What each chart shows. A series has a label, a colour, and a function that computes its value from two scrapes,
// which are `lookBack` scrapes apart. NaN leaves a gap.

import { count, duration } from "./dom.js";

const [PROMPT, LOCAL, LOADED] = ["prompt_tokens", "prefix_cache_hits", "external_prefix_cache_hits"].map((name) => {
  return `vllm:${name}_total`;
});
const FIRST_TOKEN = "vllm:time_to_first_token_seconds";

const added = (name, now, before) => now[name] - before[name];
const gauge = (name) => (now) => now[name];
const rate = (name) => (now, before) => added(name, now, before) / (now.at - before.at);
const share = (name) => (now, before) => (100 * added(name, now, before)) / added(PROMPT, now, before);

/** The mean wait for a first token, if `source` supplied most of those prompts' tokens. */
const waitWith = (source) => (now, before) => {
  const [all, local, loaded] = [PROMPT, LOCAL, LOADED].map((name) => added(name, now, before));
  const [[most]] = Object.entries({ computed: all - local - loaded, local, loaded }).sort((a, b) => b[1] - a[1]);
  return most === source ? added(`${FIRST_TOKEN}_sum`, now, before) / added(`${FIRST_TOKEN}_count`, now, before) : NaN;
};

export const CHARTS = [
  {
    title: "Time to first token",
    format: duration,
    leastTop: 0.1,
    lookBack: 1,
    areEvents: true, // drawn as bars, and the legend has the latest of each
    series: [
      ["computed", "computed", waitWith("computed")],
      ["local", "local", waitWith("local")],
      ["loaded", "store", waitWith("loaded")],
    ],
  },
  {
    title: "Hit rate",
    format: (value) => `${count(value)}%`,
    leastTop: 100,
    lookBack: 10, // prompts come in bursts
    series: [
      ["found locally", "local", share(LOCAL)],
      ["loaded", "store", share(LOADED)],
    ],
  },
  { title: "Computed", series: [["tokens/s, of prompts and answers", "computed", rate("computed")]] },
  { title: "Generated", series: [["tokens/s", "plain", rate("vllm:generation_tokens_total")]] },
  {
    title: "Queue",
    series: [
      ["running", "plain", gauge("vllm:num_requests_running")],
      ["waiting", "store-3", gauge("vllm:num_requests_waiting")],
    ],
  },
].map((chart) => ({ format: count, leastTop: 2, lookBack: 3, ...chart }));
