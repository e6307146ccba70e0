// Scales, axes, marks and hover details.

// A scale is a function from a value to 0..1, with its ticks.
function linearScale(most, tickCount, {whole = false, exact = false} = {}) {
  const rough = Math.max((most || 1) / tickCount, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough * .999);
  const end = exact && most > 0 ? most : Math.ceil((most || 1) / step) * step;
  const ticks = Array.from({length: Math.floor(end / step + 1e-9) + 1}, (_, i) => i * step);
  return Object.assign(value => value / end, {ticks, end});
}

function logScale(least, most) {
  const [low, high] = [Math.floor(Math.log10(least)), Math.log10(most * 1.8)];
  const factors = high - low < 3 ? [1, 3] : [1];
  const powers = Array.from({length: Math.floor(high) - low + 1}, (_, i) => 10 ** (low + i));
  const ticks = powers.flatMap(power => factors.map(factor => factor * power)).filter(tick => tick <= 10 ** high);
  return Object.assign(value => Math.max(0, (Math.log10(value) - low) / (high - low)), {ticks, log: true});
}

// Logarithmic only where a linear scale would press a limit, or half of the values, flat against the axis.
function latencyScale(values, ...limits) {
  const sorted = [...values, ...limits].filter(value => value > 0).sort((a, b) => a - b);
  const most = sorted.at(-1) ?? 1;
  const flat = most > 25 * Math.min(sorted[sorted.length >> 1], ...limits.filter(limit => limit > 0));
  return flat ? logScale(Math.max(sorted[0], most / 1e5), most) : linearScale(most * 1.04, 5);
}

// An axis is a scale, its title, and how to write a tick. One of durations has a single unit, unless it is logarithmic.
function timeAxis(scale, title) {
  if (scale.log) return {scale, title: `${title} (log scale)`, write: ms => ms < 1e3 ? `${ms} ms` : `${ms / 1e3} s`};
  const [unit, size] = scale.end >= 2000 ? ["s", 1000] : ["ms", 1];
  return {scale, title: `${title} (${unit})`, write: ms => plainNumber(ms / size)};
}

const at = value => Math.round(value * 10) / 10;
const rule = (kind, x1, y1, x2, y2) => svg("line", {class: kind, x1: at(x1), y1: at(y1), x2: at(x2), y2: at(y2)});
const box = (kind, x, y, width, height) =>
  svg("rect", {class: kind, x: at(x), y: at(y), width: at(Math.max(width, 0)), height: at(height)});
const words = (text, x, y, anchor = "start", kind = "") =>
  svg("text", {class: kind, x: at(x), y: at(y), "text-anchor": anchor}, text);
const polyline = (kind, points) => svg("polyline", {class: kind, points: points.map(point => point.map(at)).join(" ")});

const circlePath = "M-2.8 0a2.8 2.8 0 1 0 5.6 0a2.8 2.8 0 1 0-5.6 0";
const kinds = {
  ok: {shape: circlePath, name: "succeeded"},
  missed: {shape: "M0-4.2 4 2.8H-4Z", name: "missed the target"},
  failed: {shape: "M-3-3 3 3M3-3-3 3", name: "failed"},
  stopped: {shape: circlePath, name: "cancelled or interrupted"},
};
const mark = (kind, x, y, size = 1) =>
  svg("path", {class: `mark ${kind}`, d: kinds[kind].shape, transform: `translate(${at(x)} ${at(y)}) scale(${size})`});

// Each entry is a drawing in a box of 20 by 12, and its meaning.
const legend = entries => html("div", {class: "legend"}, entries.filter(entry => entry).map(([sample, name]) =>
  html("span", {}, svg("svg", {viewBox: "0 0 20 12", "aria-hidden": true}, sample), name)));

const hover = document.getElementById("hover");
addEventListener("scroll", () => hover.hidden = true, {passive: true});

function showDetails({title, pairs, text}, event) {
  const known = pairs.filter(pair => pair && pair[1] !== "-");
  hover.replaceChildren(html("b", {}, title),
    html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])), quiet(text) || "");
  hover.hidden = false;
  const place = (pointer, size, room) => Math.max(8, pointer + size + 22 < room ? pointer + 14 : pointer - size - 14);
  hover.style.left = `${place(event.clientX, hover.offsetWidth, innerWidth)}px`;
  hover.style.top = `${place(event.clientY, hover.offsetHeight, innerHeight)}px`;
}

// A spot is {x, y, details()}, and reaches to x2 if it is a bar. The nearest answers, so that small marks are easy to
// hit.
function watchPointer(picture, width, spots) {
  const ring = svg("circle", {class: "ring", r: 0});
  const leave = () => { hover.hidden = true; ring.setAttribute("r", 0); };
  const move = event => {
    const bounds = picture.getBoundingClientRect();
    const [x, y] =
      [event.clientX - bounds.left, event.clientY - bounds.top].map(pixels => pixels * width / bounds.width);
    const distance = spot => Math.hypot(Math.max(spot.x - x, x - (spot.x2 ?? spot.x), 0), spot.y - y);
    const nearest = spots.reduce((best, spot) => distance(spot) < distance(best) ? spot : best, spots[0]);
    if (!nearest || distance(nearest) > 30) return leave();
    fill(ring, {cx: nearest.x, cy: nearest.y, r: nearest.x2 == null ? 6.5 : 0}, []);
    showDetails(nearest.details(), event);
  };
  picture.append(ring);
  picture.addEventListener("pointermove", move);
  picture.addEventListener("pointerdown", move);
  picture.addEventListener("pointerleave", event => event.pointerType === "touch" || leave());
}

// Charts are drawn at the width that they get, so that their text keeps its size. draw(width) gives {height, parts,
// spots}.
const painters = new WeakMap();
function figure(name, description, draw) {
  const node = html("figure", {"data-chart": name});
  let paintedWidth = 0;
  painters.set(node, width => {
    if (width === paintedWidth || width === 0) return;
    paintedWidth = width;
    const {height, parts, spots} = draw(width);
    const picture = svg("svg", {viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description}, parts);
    watchPointer(picture, width, spots);
    node.replaceChildren(picture);
  });
  return node;
}

function paintFigures() {
  const nodes = [...document.querySelectorAll("figure")];
  const widths = nodes.map(node => node.clientWidth);
  nodes.forEach((node, i) => painters.get(node)(widths[i]));
}
addEventListener("resize", paintFigures);

// The frame of a chart. Its x() and y() turn values into pixels.
function axes(width, height, across, up) {
  const [left, right, top, bottom] = [48, width - 14, 26, height - 38];
  const x = value => left + across.scale(value) * (right - left);
  const y = value => bottom - up.scale(value) * (bottom - top);
  const parts = [
    svg("g", {class: "up"}, up.scale.ticks.map(tick =>
      svg("g", {}, rule("grid", left, y(tick), right, y(tick)), words(up.write(tick), left - 7, y(tick) + 4, "end")))),
    svg("g", {class: "across"}, across.scale.ticks.map(tick =>
      svg("g", {}, rule("axis", x(tick), bottom, x(tick), bottom + 4),
        words(across.write(tick), x(tick), bottom + 17, "middle")))),
    rule("axis", left, bottom, right, bottom),
    words(across.title, (left + right) / 2, height - 3, "middle"),
    words(up.title, 0, 11, "start", "strong"),
  ];
  return {left, right, top, bottom, x, y, parts};
}

const ticksFor = width => Math.max(3, Math.floor(width / 90));

const targetLine = (frame, ms) => ms != null && rule("target", frame.left, frame.y(ms), frame.right, frame.y(ms));
const targetLegend = ms => ms != null && [rule("target", 0, 6, 20, 6), `target, ${duration(ms)}`];
