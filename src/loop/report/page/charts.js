// The charts of whole phases: the waterfall, the percentile curves and latency against load.

function drawWaterfall(group, {span, allowed, metric}, width) {
  const [left, right, top, pitch] = [146, width - 12, allowed == null ? 6 : 20, 30];
  const bottom = top + pitch * group.bars.length;
  const axis =
    timeAxis(linearScale(span * 1.02, ticksFor(width - left) + 1, {exact: true}), "Time since the planned send");
  const x = ms => left + Math.min(axis.scale(ms), 1) * (right - left);
  const total = totalOf(group);
  const parts = axis.scale.ticks.map(tick =>
    [rule("grid", x(tick), top, x(tick), bottom), words(axis.write(tick), x(tick), bottom + 15, "middle")]);
  if (allowed != null) {
    parts.push(rule("target", x(allowed), top - 4, x(allowed), bottom),
      words(`${metric} target`, Math.min(x(allowed), width - 55), top - 9, "middle"));
  }
  const spots = [];
  let start = 0;
  for (const [i, {segment, caveat, ms}] of group.bars.entries()) {
    const [from, y] = [x(start), top + pitch * (i + .5)];
    const to = Math.max(x(start += ms), from + (ms ? 1.5 : 0));
    const cut = start > axis.scale.end;
    const outline =
      `M${at(from)} ${y - 9}H${at(cut ? to - 8 : to)}L${at(to)} ${y}L${at(cut ? to - 8 : to)} ${y + 9}H${at(from)}Z`;

    parts.push(svg("g", {class: `segment ${segment}`},
      words(segment, 0, y + (caveat ? 0 : 4), "start", "strong"), caveat && words(caveat, 0, y + 12),
      svg("path", {class: "bar", d: outline}), caveat && svg("path", {class: "hatch", d: outline}),
      words(duration(ms), left - 10, y + 4, "end", "strong")));
    const pairs = [["time", duration(ms)], ["of the whole reply", `${plainNumber(100 * ms / total)}%`],
      ["ends at", duration(start)]];
    spots.push({x: from, x2: to, y, details: () => ({title: caveat ? `${segment} (${caveat})` : segment, pairs})});
  }
  parts.push(words(axis.title, Math.min((left + right) / 2, width - 105), bottom + 33, "middle"));
  return {height: bottom + 37, parts, spots};
}

const totalOf = group => group.bars.reduce((sum, bar) => sum + bar.ms, 0);

function waterfallKey({groups, span}) {
  const hatched = groups.some(group => group.bars.some(bar => bar.caveat));
  return (hatched ? " Hatched segments were not timed request by request." : "") +
    (groups.some(group => totalOf(group) > span * 1.02) ? " A pointed bar runs past the scale." : "");
}

function waterfallCharts(chart) {
  return chart.groups.length > 0 && html("div", {class: "columns"}, chart.groups.map(group =>
    block([capitalised(group.title), " ", html("small", {}, `${duration(totalOf(group))} in all`)],
      figure("waterfall", `The segments of ${group.title}`, width => drawWaterfall(group, chart, width)))));
}

function intervalText({low, high}) {
  if (low == null && high == null) return "too few requests";
  if (low == null) return `up to ${duration(high)}`;
  return high == null ? `${duration(low)} or more` : `${duration(low)} to ${duration(high)}`;
}

// An interval that has no upper bound trails off in dashes.
const whisker = (kind, frame, x, {ms, low, high}) => [
  rule(`whisker ${kind}`, x, frame.y(low ?? ms), x, frame.y(high ?? ms)),
  high == null && rule(`whisker open ${kind}`, x, frame.y(ms), x, frame.y(ms) - 17),
];
const whiskerLegend = estimates => [[rule("whisker ok", 10, 0, 10, 12), "95% interval"],
  estimates.some(estimate => estimate.high == null) &&
    [rule("whisker open ok", 10, 0, 10, 12), "too few requests to bound it"]];

// Each further nine gets the same room, since the tail is what a target is about.
function percentileAxis(last, width) {
  const nines = p => -Math.log10(1 - Math.min(p, 99.99) / 100);
  const ticks = [];
  for (const p of [50, 95, 99, 99.9, 99.99, 0, 90]) {
    if (p <= last && ticks.every(other => Math.abs(nines(p) - nines(other)) / nines(last) * width > 36)) ticks.push(p);
  }
  return {scale: Object.assign(p => nines(p) / nines(last), {ticks}), title: "Percentile", write: p => `p${p}`};
}

function drawPercentiles({label, curves, limits}, width) {
  const last = Math.max(...curves.map(curve => curve.points.at(-1)[0]), ...limits.map(limit => limit.p));
  const values =
    curves.flatMap(({points, estimates}) => [...points.map(([, ms]) => ms), ...estimates.map(each => each.high)]);
  const scale = latencyScale(values, ...limits.map(limit => limit.ms));
  const frame = axes(width, 230, percentileAxis(last, width), timeAxis(scale, capitalised(label)));
  const spots = [];
  for (const {name, points, estimates} of curves) {
    const kind = name || "ok";
    const title = p => `${label} at p${+p.toFixed(p < 99 ? 0 : 2)}${name && ", " + name}`;
    frame.parts.push(polyline(`line ${kind}`, points.map(([p, ms]) => [frame.x(p), frame.y(ms)])));
    for (const estimate of estimates) {
      const [x, y] = [frame.x(estimate.p), frame.y(estimate.ms)];
      frame.parts.push(whisker(kind, frame, x, estimate),
        svg("circle", {class: `solid ${kind}`, cx: at(x), cy: at(y), r: 3.2}));
      const pairs = [["time", duration(estimate.ms)], ["95% interval", intervalText(estimate)]];
      spots.push({x, y, details: () => ({title: title(estimate.p), pairs})});
    }
    for (const [p, ms] of points) {
      if (estimates.some(estimate => Math.abs(frame.x(estimate.p) - frame.x(p)) < 8)) continue;
      spots.push({x: frame.x(p), y: frame.y(ms), details: () => ({title: title(p), pairs: [["time", duration(ms)]]})});
    }
  }
  for (const {p, ms} of limits) {
    const [x, y] = [frame.x(p), frame.y(ms)];
    frame.parts.push(polyline("target", [[frame.left, y], [x, y], [x, frame.bottom]]),
      box("corner", x - 3, y - 3, 6, 6));
  }
  frame.parts.push(words(limits.map(({p, ms}) => `■ p${p} ≤ ${duration(ms)}`).join("  "), frame.right, 11, "end"));
  return {height: 230, parts: frame.parts, spots};
}

function percentileCharts(charts) {
  if (!charts.length) return [];
  const names = charts[0].curves.map(curve => curve.name).filter(name => name);
  return [
    html("div", {class: charts.length % 2 ? "multiples" : "multiples pairwise"}, charts.map(chart =>
      figure(`percentiles ${chart.metric}`, `Percentiles of the ${chart.label}`, width =>
        drawPercentiles(chart, width)))),
    legend([...names.map(name => [rule(`line ${name}`, 0, 6, 20, 6), name]),
      ...whiskerLegend(charts.flatMap(chart => chart.curves).flatMap(curve => curve.estimates)),
      charts.some(chart => chart.limits.length) && [box("corner", 7, 3, 6, 6), "target: the curve must pass below"]]),
  ];
}

function drawLoad({axis, from, points}, focus, width) {
  const measured = points.filter(point => point.tail);
  const scale =
    linearScale(points.at(-1).load * 1.04, ticksFor(width), {whole: axis !== "Requests a second", exact: true});
  const values = measured.flatMap(({median, tail}) => [median, tail.ms, tail.high]);
  const frame = axes(width, 290, {scale, title: axis, write: plainNumber},
    timeAxis(latencyScale(values, focus.allowed), capitalised(focus.label)));
  frame.parts.push(
    polyline("line before", measured.map(point => [frame.x(point.load), frame.y(point.median)])),
    polyline("line ok", measured.map(point => [frame.x(point.load), frame.y(point.tail.ms)])),
    targetLine(frame, focus.allowed));
  const spots = points.map(({load, name, requests, median, tail, met}) => {
    const [x, y] = [frame.x(load), tail ? frame.y(tail.ms) : frame.top];
    frame.parts.push(tail && whisker("ok", frame, x, tail),
      mark(!tail ? "failed" : met === false ? "missed" : "ok", x, y, 1.5));
    const pairs =
      [["requests", wholeNumber(requests)], ["median", duration(median)], [`p${focus.p}`, duration(tail?.ms)],
      tail && ["95% interval", intervalText(tail)], met != null && ["target", met ? "met" : "missed"]];
    return {x, y, details: () => ({title: name, pairs})};
  });
  return {height: 290, parts: frame.parts, spots};
}

function loadSection({load, focus, sweep}) {
  if (!load.points.length) return null;
  const title = "Latency against load";
  if (load.points.length === 1) {
    return section("load", title, "", quiet("The load never varied in this run. To see how latency grows with it, " +
      "measure with --sweep, or report several runs at different loads together."));
  }
  const caption = {
    sweep: "A point for each step of the sweep.",
    runs: "A point for each run of this report.",
    requests: "Requests by how many were open when they were sent. To find the highest rate, measure with --sweep.",
  }[load.from];
  return section("load", title, caption,
    figure("load", `The ${focus.label} against load`, width => drawLoad(load, focus, width)),
    legend([[rule("line ok", 0, 6, 20, 6), `p${focus.p}`], [rule("line before", 0, 6, 20, 6), "median"],
      ...whiskerLegend(load.points.flatMap(point => point.tail ?? [])), targetLegend(focus.allowed),
      load.points.some(point => point.tail && point.met === false) && [mark("missed", 10, 7), kinds.missed.name],
      load.points.some(point => !point.tail) && [mark("failed", 10, 6), "nothing succeeded"]]),
    table(sweep));
}
