// The plots. They share one cursor, which the pointer or the arrow keys move.

const PLOTS = [
  { title: "Traffic a second", format: count, floor: 4, series: [
    { field: "arrival_rate", label: "arrived", color: "faint", dashed: true },
    { field: "throughput", label: "served", color: "blue" },
  ] },
  { title: "Connections", format: count, floor: 4, marked: true, series: [
    { field: "total", label: "open", color: "blue" },
    { field: "busy", label: "busy", color: "green" },
    { field: "min", label: "min", color: "faint", dashed: true },
    { field: "max", label: "max", color: "violet", dashed: true },
    { field: "limit", label: "limit", color: "red", dashed: true, distant: true },
  ] },
  { title: "Waits", format: duration, floor: 0.004, series: [
    { field: "wait_p50", label: "wait p50", color: "blue" },
    { field: "wait_p99", label: "wait p99", color: "amber" },
    { field: "query_p50", label: "statement p50", color: "faint", dashed: true },
  ] },
  { title: "Refusals a second", format: count, floor: 4, series: [
    { field: "rejection_rate", label: "rejected", color: "red" },
    { field: "timeout_rate", label: "timed out", color: "amber" },
    { field: "error_rate", label: "failed statements", color: "faint", dashed: true },
  ] },
];
const MARGIN = { left: 50, right: 6, top: 16, bottom: 18 };
const LONGEST_GAP = 5;

let plotted = { points: [], decisions: [], now: 0, span: 60 };
let cursor = null;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * 0.9999);
}

// A limit far above everything else would flatten the other lines, so then it stays off the scale.
function scaleTop(plot, points) {
  const peak = (series) => Math.max(0, ...series.flatMap(({ field }) => points.map((point) => point[field])));
  const near = Math.max(plot.floor, peak(plot.series.filter((series) => !series.distant)));
  const all = Math.max(near, peak(plot.series));
  return roundUp(all <= near * 4 ? all : near);
}

function nearest(list, time) {
  const distance = (entry) => Math.abs(entry.time - time);
  return list.reduce((best, entry) => (distance(entry) < distance(best) ? entry : best), list[0]);
}

function drawPlot(plot) {
  const { now, span } = plotted;
  const visible = (entry) => entry.time >= now - span;
  const points = plotted.points.filter(visible);
  const { width, height } = plot.svg.getBoundingClientRect();
  const [right, bottom, top] = [width - MARGIN.right, height - MARGIN.bottom, scaleTop(plot, points)];
  const x = (time) => Math.min(right, right - ((now - time) / span) * (right - MARGIN.left));
  const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);
  const parts = [];

  for (const part of [0, 0.5, 1]) {
    const [level, time] = [y(top * part), now - span * part];
    parts.push(
      shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: level, y2: level }),
      shape("text", { x: MARGIN.left - 6, y: level + 4, "text-anchor": "end" }, plot.format(top * part)),
      shape("text", { x: x(time), y: height - 3, "text-anchor": ["end", "middle", "start"][part * 2] }, clock(time)),
    );
  }
  const read = cursor === null ? points.at(-1) : nearest(points, cursor);
  for (const series of [...plot.series].reverse()) {
    let last = -Infinity;
    const steps = points.filter((point) => point[series.field] <= top * 1.001).map((point) => {
      const move = point.time - last > LONGEST_GAP ? "M" : "L";
      last = point.time;
      return `${move}${x(point.time).toFixed(1)} ${y(point[series.field]).toFixed(1)}h0`;
    });
    const look = { class: series.dashed ? "series dashed" : "series", style: `color: var(--${series.color})` };
    parts.push(shape("path", { ...look, d: steps.join("") }));
    write(series.value, read ? plot.format(read[series.field]) : "");
  }

  let caption = cursor !== null && read ? `At ${clock(read.time)}` : "";
  if (plot.marked) {
    const marks = plotted.decisions.filter(visible);
    const describe = (mark) => `${clock(mark.time)} ${sizeChange(mark)}: ${mark.reason ?? mark.source}`;
    for (const mark of marks) {
      parts.push(shape("path", { class: "mark", d: `M${x(mark.time)} 12l-4 -8h8z` }, shape("title", {}, describe(mark))));
    }
    if (marks.length > 0) caption = "▼ " + describe(nearest(marks, cursor ?? now));
  }
  if (cursor !== null && read) {
    parts.push(shape("line", { class: "cursor", x1: x(read.time), x2: x(read.time), y1: MARGIN.top, y2: bottom }));
  }
  write(plot.caption, caption);
  plot.svg.replaceChildren(...parts);
}

function drawPlots(changes) {
  plotted = { ...plotted, ...changes };
  PLOTS.forEach(drawPlot);
}

function moveCursor(time) {
  cursor = time === null ? null : Math.min(plotted.now, Math.max(plotted.now - plotted.span, time));
  drawPlots();
}

for (const plot of PLOTS) {
  const legend = plot.series.map((series) => {
    series.value = element("b");
    const swatch = element("i", { class: series.dashed ? "dashed" : "", style: `color: var(--${series.color})` });
    return element("span", {}, swatch, series.label + " ", series.value);
  });
  plot.svg = shape("svg", { role: "img", tabindex: 0, "aria-label": `${plot.title}. The arrow keys move through time.` });
  plot.caption = element("p");
  plot.svg.addEventListener("pointermove", (event) => {
    const box = plot.svg.getBoundingClientRect();
    const part = (box.right - MARGIN.right - event.clientX) / (box.width - MARGIN.left - MARGIN.right);
    moveCursor(plotted.now - part * plotted.span);
  });
  plot.svg.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) moveCursor((cursor ?? plotted.now) + step * (event.shiftKey ? 10 : 1));
    if (event.key === "Escape") moveCursor(null);
  });
  for (const name of ["pointerleave", "blur"]) plot.svg.addEventListener(name, () => moveCursor(null));
  const caption = element("figcaption", {}, element("h2", {}, plot.title), ...legend);
  byId("plots").append(element("figure", {}, caption, plot.svg, plot.caption));
}
