// Draws the report. Names come from the model, so they are only ever set as text.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const { flops_per_second: peakFlops, bytes_per_second: peakBytes } = report.roof;
const WIDTH = 960;
const COLOURS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#999999"];

const figure = (value) => (Number.isFinite(value) ? String(Number(value.toPrecision(3))) : "");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b));
const greatest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

const inSteps = sum(report.steps.map((step) => step.ms));
const steps = report.steps.map((step, number) => {
  const seconds = step.ms / 1e3 || NaN;
  const [flopRate, byteRate] = [step.flops / seconds, step.bytes / seconds];
  const ofRoof = Math.max(flopRate / peakFlops, byteRate / peakBytes);
  return { ...step, number, flopRate, byteRate, ofRoof, share: step.ms / inSteps };
});
const timeOf = (kind) => sum(steps.filter((step) => step.name === kind).map((step) => step.ms));
const kinds = [...new Set(steps.map((step) => step.name))].sort((a, b) => timeOf(b) - timeOf(a));
const colour = (kind) => COLOURS[Math.min(kinds.indexOf(kind), COLOURS.length - 1)];

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function mark(chart, tag, step, geometry) {
  const shape = add(chart, tag, { ...geometry, fill: colour(step.name), "data-step": step.number });
  add(shape, "title", {}, `${step.name}: ${figure(step.ms)} ms`);
}

function drawSummary() {
  document.title = byId("model").textContent = report.model;
  const { 0: quickest, 99: slow } = report.percentiles_ms;
  byId("summary").textContent =
    `${figure(report.total_ms)} ms a run on ${report.target} (${report.device}). Of ` +
    `${report.iterations} runs the quickest took ${figure(quickest)} ms, and 99% ${figure(slow)} ms or less.`;
  for (const kind of kinds) {
    const entry = add(byId("legend"), "span", {}, `${kind} ${figure((100 * timeOf(kind)) / inSteps)}%`);
    entry.prepend(add(entry, "i", { style: `background: ${colour(kind)}` }));
  }
}

function drawTimeline() {
  const chart = byId("timeline");
  const [left, lane] = [120, 22];
  const bottom = kinds.length * lane;
  const span = greatest(report.timeline.map((it) => it.start_ms + it.ms)) || 1;
  const x = (ms) => left + (ms / span) * (WIDTH - left - 40);
  chart.setAttribute("viewBox", `0 0 ${WIDTH} ${bottom + 22}`);
  kinds.forEach((kind, at) => add(chart, "text", { x: 0, y: at * lane + 15 }, kind));
  for (const ms of [0, 1, 2, 3, 4].map((quarter) => (quarter * span) / 4)) {
    add(chart, "line", { class: "grid", x1: x(ms), x2: x(ms), y1: 0, y2: bottom });
    add(chart, "text", { x: x(ms), y: bottom + 16, "text-anchor": "middle" }, `${figure(ms)} ms`);
  }
  for (const { step, start_ms, ms } of report.timeline) {
    const width = Math.max(x(ms) - left - 0.5, 1);
    const y = kinds.indexOf(steps[step].name) * lane + 2;
    mark(chart, "rect", steps[step], { x: x(start_ms), y, width, height: lane - 4 });
  }
}

// A logarithmic axis over whole decades that hold all of `values`.
function axis(values, from, to) {
  const low = Math.floor(Math.log10(least(values)));
  const high = Math.floor(Math.log10(greatest(values))) + 1;
  const ticks = Array.from({ length: high - low + 1 }, (_, at) => 10 ** (low + at));
  return { ticks, at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from) };
}

function drawRoofline() {
  byId("roof").textContent =
    `Measured here: ${figure(peakFlops / 1e9)} GFLOP/s in a large matrix product, and ` +
    `${figure(peakBytes / 1e9)} GB/s in a long sum. A step whose data stays in a cache can lie above ` +
    "the roof. A dot's area is its share of the time; steps without arithmetic are only in the table.";
  const chart = byId("roofline");
  const [left, right, top, bottom] = [80, WIDTH - 20, 10, 340];
  const shown = steps.filter((step) => step.flopRate > 0 && step.bytes > 0);
  const ridge = peakFlops / peakBytes;
  const x = axis([ridge, ...shown.map((step) => step.flops / step.bytes)], left, right);
  const [first, last] = [x.ticks[0], x.ticks.at(-1)];
  const y = axis([peakFlops, first * peakBytes, ...shown.map((step) => step.flopRate)], bottom, top);
  chart.setAttribute("viewBox", `0 0 ${WIDTH} ${bottom + 40}`);
  for (const tick of x.ticks) {
    add(chart, "line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom });
    add(chart, "text", { x: x.at(tick), y: bottom + 16, "text-anchor": "middle" }, figure(tick));
  }
  for (const tick of y.ticks) {
    add(chart, "line", { class: "grid", x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) });
    add(chart, "text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, figure(tick / 1e9));
  }
  add(chart, "text", { x: WIDTH / 2, y: bottom + 36, "text-anchor": "middle" }, "FLOP per byte");
  add(chart, "text", { transform: `translate(12 ${bottom / 2}) rotate(-90)` }, "GFLOP/s");
  const corners = [[first, first * peakBytes], [ridge, peakFlops], [last, peakFlops]];
  add(chart, "polyline", { class: "roof", points: corners.map(([a, b]) => `${x.at(a)},${y.at(b)}`).join(" ") });
  for (const step of shown.sort((a, b) => b.ms - a.ms)) {
    const r = Math.max(3, 24 * Math.sqrt(step.share));
    mark(chart, "circle", step, { cx: x.at(step.flops / step.bytes), cy: y.at(step.flopRate), r });
  }
}

const COLUMNS = {
  "#": (step) => String(step.number),
  Kind: (step) => step.name,
  ms: (step) => step.ms,
  "% of time": (step) => 100 * step.share,
  "GFLOP/s": (step) => step.flopRate / 1e9,
  "GB/s": (step) => step.byteRate / 1e9,
  "% of roof": (step) => 100 * step.ofRoof,
  "ONNX nodes": (step) => step.onnx_nodes.join(", "),
};

function drawTable(sortedBy) {
  byId("headings").replaceChildren();
  byId("steps").replaceChildren();
  for (const name of Object.keys(COLUMNS)) {
    const heading = add(byId("headings"), "th", name === sortedBy ? { "aria-sort": "other" } : {});
    add(heading, "button", {}, name).onclick = () => drawTable(name);
  }
  const order = (a, b) =>
    typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (b || 0) - (a || 0);
  for (const step of [...steps].sort((a, b) => order(COLUMNS[sortedBy](a), COLUMNS[sortedBy](b)))) {
    const row = add(byId("steps"), "tr", { "data-step": step.number, tabindex: 0 });
    for (const value of Object.values(COLUMNS).map((column) => column(step))) {
      add(row, "td", {}, typeof value === "string" ? value : figure(value));
    }
  }
}

function choose(event) {
  const number = event.target.closest("[data-step]")?.dataset.step;
  if (number === undefined) return;
  for (const element of document.querySelectorAll("[data-step]")) {
    element.classList.toggle("chosen", element.dataset.step === number);
  }
  byId("detail").textContent = `${steps[number].text}\n${steps[number].onnx_nodes.join(", ")}`;
}

drawSummary();
drawTimeline();
drawRoofline();
drawTable("ms");
document.addEventListener("click", choose);
document.addEventListener("focusin", choose);
