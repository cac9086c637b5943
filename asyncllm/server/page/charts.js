// Live charts of the whole server, from a scrape each second.

import { scrape } from "./api.js";
import { byId, count, fromTemplate, reading } from "./dom.js";

const SECONDS = 60;
const RATE_SECONDS = 3;
const HIT_RATE_SECONDS = 10; // a longer window, because prompts come in bursts

const added = (name, now, before) => now[`vllm:${name}_total`] - before[`vllm:${name}_total`];
const gauge = (name) => (now) => now[name];
const rate = (name) => (now, before) => added(name, now, before) / (now.at - before.at);
const share = (name) => (now, before) => (100 * added(name, now, before)) / added("prompt_tokens", now, before);

// A series has a label, a colour, and a function that computes its value from two scrapes. NaN leaves a gap.
const CHARTS = [
  { title: "Generation", series: [["tokens/s", "plain", rate("generation_tokens")]] },
  { title: "Prompts", series: [["tokens/s", "plain", rate("prompt_tokens")]] },
  {
    title: "Queue",
    series: [
      ["running", "plain", gauge("vllm:num_requests_running")],
      ["waiting", "computed", gauge("vllm:num_requests_waiting")],
    ],
  },
  {
    title: "Hit rate",
    unit: "%",
    lookBack: HIT_RATE_SECONDS,
    series: [
      ["found locally", "local", share("prefix_cache_hits")],
      ["loaded", "store", share("external_prefix_cache_hits")],
    ],
  },
].map((chart) => {
  const node = fromTemplate("chart");
  node.querySelector("h2").textContent = chart.title;
  byId("charts").append(node);
  return { unit: "", lookBack: RATE_SECONDS, ...chart, node };
});

let scrapes = [];

function draw({ node, series, unit, lookBack }) {
  const end = scrapes.at(-1)?.at;
  const lines = series.map(([, , value]) => {
    const points = scrapes.map((now, index) => {
      return { x: 100 - (100 * (end - now.at)) / SECONDS, y: value(now, scrapes[Math.max(index - lookBack, 0)]) };
    });
    return points.filter(({ x }) => x >= 0);
  });
  const top = unit === "%" ? 100 : roundUp(Math.max(...lines.flat().map(({ y }) => y || 0)));
  const svg = node.querySelector("svg");
  const drawn = lines.flatMap((line, index) => paths(svg, line, top, series[index][1]));
  svg.replaceChildren(svg.firstElementChild, ...drawn);
  node.querySelector(".top").textContent = `0 to ${count(top)}${unit}`;
  const legend = series.map(([label, colour], index) => {
    const value = lines[index].at(-1)?.y;
    return reading(Number.isFinite(value) ? count(value) + unit : "–", label, colour);
  });
  node.querySelector(".legend").replaceChildren(...legend);
}

/** Two SVG paths for a series: its line, and the area under it. */
function paths(svg, points, top, colour) {
  const runs = [[]];
  for (const { x, y } of points) {
    if (Number.isFinite(y)) runs.at(-1).push([x, 100 - (100 * y) / top]);
    else runs.push([]);
  }
  const drawn = runs.filter((run) => run.length);
  const shapes = { area: (run) => `M${run.join("L")}V100H${run[0][0]}Z`, line: (run) => `M${run.join("L")}h0` };
  return Object.entries(shapes).map(([kind, shape]) => {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("class", `${kind} ${colour}`);
    path.setAttribute("d", drawn.map(shape).join(""));
    return path;
  });
}

/** Rounds up to 2, 5, 10, 20, 50 and so on. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return power * [1, 2, 5, 10].find((digit) => digit * power >= Math.max(value, 2));
}

function showStatus(words, className) {
  const status = byId("status");
  if (status.textContent !== words) Object.assign(status, { textContent: words, className });
}

async function poll() {
  try {
    const now = { ...(await scrape()), at: performance.now() / 1000 };
    const restarted = scrapes.length && added("generation_tokens", now, scrapes.at(-1)) < 0;
    scrapes = [...(restarted ? [] : scrapes), now].filter(({ at }) => now.at - at <= SECONDS + HIT_RATE_SECONDS);
    showStatus("Live", "local");
  } catch (error) {
    scrapes = [];
    showStatus(error.status ? `No metrics (${error.status})` : "Not reachable", "failed");
  }
  CHARTS.forEach(draw);
  setTimeout(poll, 1000);
}

poll();
