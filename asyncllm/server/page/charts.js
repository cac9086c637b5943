// Draws live charts of the whole server, from a scrape each second.

import { scrape } from "./api.js";
import { byId, element, fromTemplate, reading } from "./dom.js";
import { CHARTS } from "./series.js";
import { Timeline } from "./timeline.js";

const timeline = new Timeline();
const nodes = CHARTS.map(({ title }) => {
  const node = fromTemplate("chart");
  node.querySelector("h2").textContent = title;
  byId("time-scale").before(node);
  return node;
});

function draw({ series, format, leastTop, lookBack, areEvents }, node) {
  const lines = series.map(([, , value]) => points(value, lookBack));
  const top = roundUp(Math.max(leastTop, ...lines.flat().map(({ y }) => y || 0)));
  const svg = node.querySelector("svg");
  const shapes = lines.flatMap((line, index) => {
    return Object.entries(outlines(line, top, areEvents)).map(([kind, d]) => [`${kind} ${series[index][1]}`, d]);
  });
  const paths = [["outage", outages()], ...shapes].map(([className, d]) => {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("class", className);
    path.setAttribute("d", d);
    return path;
  });
  svg.replaceChildren(svg.firstElementChild, ...paths);
  node.querySelector(".top").textContent = `0 to ${format(top)}`;
  const legend = series.map(([label, colour], index) => {
    const value = lines[index].findLast(({ y }) => !areEvents || Number.isFinite(y))?.y;
    return reading(Number.isFinite(value) ? format(value) : "–", label, colour);
  });
  node.querySelector(".legend").replaceChildren(...legend);
}

/** No value is computed across the start of a run, where the counters may have started again. */
function points(value, lookBack) {
  const all = timeline.runs.flatMap((run) => [
    { x: timeline.x(run[0]), y: NaN },
    ...run.map((now, index) => ({ x: timeline.x(now), y: value(now, run[Math.max(index - lookBack, 0)]) })),
  ]);
  return all.filter(({ x }) => x >= 0);
}

/** The SVG path data of a series, by the class that styles it. */
function outlines(line, top, areEvents) {
  const pieces = [[]];
  for (const { x, y } of line) {
    if (Number.isFinite(y)) pieces.at(-1).push([x, 100 - (100 * y) / top]);
    else pieces.push([]);
  }
  if (areEvents) return { bars: pieces.flat().map((point) => `M${point}V100`).join("") };
  const each = (shape) => pieces.filter((piece) => piece.length).map(shape).join("");
  return {
    area: each((piece) => `M${piece.join("L")}V100H${piece[0][0]}Z`),
    line: each((piece) => `M${piece.join("L")}h0`),
  };
}

function outages() {
  const x = (scraped) => Math.max(timeline.x(scraped), 0);
  const band = (run, index) => `M${x(timeline.runs[index].at(-1))},0V100H${x(run[0])}V0Z`;
  return timeline.runs.slice(1).map(band).join("");
}

/** Rounds up to 1, 2, 5, 10, 20 and so on. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((digit) => digit * power >= value);
}

function drawTimeScale() {
  const labels = [0, 50, 100].map((x) => {
    const age = Math.round(Date.now() / 1000 - timeline.timeAt(x));
    return age < 2 ? "now" : age < 120 ? `${age} s ago` : `${Math.round(age / 60)} min ago`;
  });
  byId("time-scale").replaceChildren(...labels.map((label) => element("span", "", label)));
}

function showStatus(words, className) {
  const status = byId("status");
  if (status.textContent === words) return;
  if (status.className === "failed" && className !== "failed") document.dispatchEvent(new Event("server-back"));
  Object.assign(status, { textContent: words, className });
}

async function poll() {
  try {
    timeline.add(await scrape(), Date.now() / 1000);
    showStatus("Live", "local");
  } catch (error) {
    timeline.interrupt();
    showStatus(["other", "key", "unavailable"].includes(error.kind) ? "No metrics" : "Not reachable", "failed");
  }
  CHARTS.forEach((chart, index) => draw(chart, nodes[index]));
  if (timeline.last) drawTimeScale();
  setTimeout(poll, 1000);
}

poll();
