// Gives the plots their data. They share one cursor, which the pointer or the arrow keys move.

const LONGEST_GAP = 5;

let plotted = { points: [], decisions: [], now: 0, span: 60 };
let cursor = null;

const shareOf = (time) => Math.min(1, 1 - (plotted.now - time) / plotted.span);
const timeAt = (share) => plotted.now - (1 - share) * plotted.span;
const visible = (entry) => shareOf(entry.time) >= 0;
const tookEffect = (one) => one.applied !== false || one.new_min !== one.old_min || one.new_max !== one.old_max;
const describe = (decision) => `${clock(decision.time)} ${sizeChange(decision)}: ${decision.reason ?? decision.source}`;

// A distant series far above the others would flatten them, so then it stays off the scale.
function scaleTop(plot, points) {
  const peak = (series) => Math.max(plot.floor, ...series.flatMap(({ field }) => points.map((point) => point[field])));
  const [near, all] = [peak(plot.series.filter((series) => !series.distant)), peak(plot.series)];
  const highest = all <= near * 4 ? all : near, unit = 10 ** Math.floor(Math.log10(highest));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= highest * 0.9999);
}

function nearest(list, time) {
  const distance = (entry) => Math.abs(entry.time - time);
  return list.reduce((best, entry) => (distance(entry) < distance(best) ? entry : best), list[0]);
}

function stepsOf(points, field, top, { width, height }) {
  return points.filter((point) => point[field] <= top * 1.001).map((point, index, shown) => {
    const move = point.time - shown[index - 1]?.time <= LONGEST_GAP ? "L" : "M";
    return `${move}${shareOf(point.time) * width} ${(1 - point[field] / top) * height}h0`;
  }).join("");
}

function updatePlot(plot) {
  const all = (selector) => plot.figure.querySelectorAll(selector);
  const points = plotted.points.filter(visible), decisions = plot.marked ? plotted.decisions.filter((one) => visible(one) && tookEffect(one)) : [];
  const top = scaleTop(plot, points), format = { count, duration }[plot.unit];
  const pointed = cursor === null ? undefined : nearest(points, cursor), read = pointed ?? points.at(-1);

  all(".y").forEach((label, index, { length }) => write(label, format((top * index) / (length - 1))));
  all(".x").forEach((label, index, { length }) => write(label, clock(timeAt(index / (length - 1)))));
  plot.series.forEach(({ field }, index) => {
    const [line] = all(`path.n${index + 1}`);
    line.setAttribute("d", stepsOf(points, field, top, line.ownerSVGElement.viewBox.baseVal));
    write(all(".legend b")[index], read ? format(read[field]) : "");
  });

  const marks = decisions.map((decision) => {
    const mark = fill(plot.mark.cloneNode(true), { x: `${shareOf(decision.time) * 100}%` });
    write(mark.querySelector("title"), describe(decision));
    return mark;
  });
  const x = pointed && `${shareOf(pointed.time) * 100}%`;
  if (x) marks.push(fill(all("line")[0].cloneNode(), { class: "cursor", x1: x, x2: x, y1: 0, y2: "100%" }));
  all(".marks")[0].replaceChildren(...marks);
  const decision = nearest(decisions, cursor ?? plotted.now);
  write(all(".hint")[0], decision ? "▼ " + describe(decision) : pointed ? `At ${clock(pointed.time)}` : "");
}

function updatePlots(changes) {
  plotted = { ...plotted, ...changes };
  PLOTS.forEach(updatePlot);
  byId("plots").hidden = false;
}

function moveCursor(time) {
  cursor = time === null ? null : Math.min(plotted.now, Math.max(timeAt(0), time));
  updatePlots();
}

PLOTS.forEach((plot, index) => {
  plot.figure = byId("plots").children[index];
  plot.mark = plot.figure.querySelector(".mark");
  const svg = fill(plot.figure.querySelector(".plot"), { tabindex: 0, "aria-label": `${plot.title}. The arrow keys move through time.` });
  svg.addEventListener("pointermove", (event) => {
    const box = svg.getBoundingClientRect();
    moveCursor(timeAt((event.clientX - box.left) / box.width));
  });
  svg.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) moveCursor((cursor ?? plotted.now) + step * (event.shiftKey ? 10 : 1));
    if (event.key === "Escape") moveCursor(null);
  });
  for (const name of ["pointerleave", "blur"]) svg.addEventListener(name, () => moveCursor(null));
});
