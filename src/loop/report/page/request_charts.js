// The charts of single requests: the timeline, and the first token against the prompt's length.

const kMostLanes = 60;

function requestDetails(request, run, segments) {
  const {n, kind, outcome, split, tag, text} = request;
  const phase = run.requests.phases[request.phase];
  return {
    title: `Request ${n}${phase.kind === "load" ? "" : ` (${phase.kind})`}: ${outcome ?? kinds[kind].name}`,
    pairs: [["planned at", duration(request.at)], run.streamed && ["first token", duration(request.ttft)],
      [outcome ? "ended after" : "whole reply", duration(request.total)],
      ...segments.map((name, i) => split?.[i] >= .05 && [`· ${name}`, duration(split[i])]),
      ["prompt tokens read", wholeNumber(request.read)], request.output > 0 &&
        ["output tokens", wholeNumber(request.output)]],
    text: [tag, text].filter(part => part).join(" · "),
  };
}

// The rarer kinds go on top.
function scatter(frame, requests, place, details) {
  const order = ["ok", "stopped", "missed", "failed"];
  const spots = requests.toSorted((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind)).map(request => {
    const [x, y] = place(request);
    return {x: frame.x(x), y: frame.y(y), request, details: () => details(request)};
  });
  const crowded = spots.length > 400;
  frame.parts.push(svg("g", {class: crowded ? "requests crowded" : "requests"}, spots.map(({x, y, request}) =>
    fill(mark(request.kind, x, y, crowded ? .8 : 1), {"data-request": request.n}, []))));
  return spots;
}

const kindLegend = requests => Object.entries(kinds).map(([kind, {name}]) =>
  requests.some(request => request.kind === kind) && [mark(kind, 10, 6.5), name]);

function phaseBands(frame, {phases, end}) {
  return phases.length > 1 && phases.map((phase, i) => {
    const [from, to] = [phase.start, phases[i + 1]?.start ?? end].map(ms => frame.x(Math.min(ms, end)));
    const name = phase.kind === "load" ? phase.name.replace(" requests", "") : phase.name || phase.kind;
    return [i % 2 === 0 && box("band", from, frame.top, to - from, frame.bottom - frame.top),
      to - from > 7 * name.length && words(name, (from + to) / 2, frame.top - 3, "middle")];
  });
}

const runAxis = (end, width) => timeAxis(linearScale(end, ticksFor(width), {exact: true}), "Time since the run began");

function drawLatencies({requests, focus}, details, width) {
  // A request without the metric, such as a failure, stands at the time that it took to end.
  const height = request => request.focus ?? request.total;
  const shown = requests.marks.filter(request => request.focus != null || request.outcome);
  const frame = axes(width, 280, runAxis(requests.end, width),
    timeAxis(latencyScale(shown.map(height), focus.allowed), capitalised(focus.label)));
  frame.parts.unshift(phaseBands(frame, requests));
  const spots = scatter(frame, shown, request => [request.at, height(request)], details);
  return {height: 280, parts: [frame.parts, targetLine(frame, focus.allowed)], spots};
}

// Each request takes the lowest lane that is free, so the lanes in use are the requests in flight.
function lanesOf(requests) {
  const freeAt = [];
  return requests.map(request => {
    const free = freeAt.findIndex(ms => ms <= request.at);
    const lane = free < 0 ? freeAt.length : free;
    freeAt[lane] = request.at + request.total;
    return lane;
  });
}

function drawInFlight({marks, end, open}, lanes, details, width) {
  const most = Math.max(...(lanes?.map(lane => lane + 1) ?? open));
  const height = lanes ? 64 + Math.min(Math.max(most * 12, 60), 240) : 170;
  const scale = linearScale(most, 4, {whole: true, exact: Boolean(lanes)});
  const frame = axes(width, height, runAxis(end, width), {scale, title: "Requests in flight", write: wholeNumber});
  const pitch = frame.y(0) - frame.y(1);
  const stretch = end / open.length;
  const spots = lanes?.map((lane, i) => {
    const {at: start, ttft, total, kind} = marks[i];
    const [x, first, x2] = [start, start + (ttft ?? total), start + total].map(frame.x);
    const [y, thickness] = [frame.y(lane + .5), Math.min(pitch * .75, 16)];
    frame.parts.push(svg("g", {class: `span ${kind}`}, box("faint", x, y - thickness / 2, x2 - x - .6, thickness),
      box("solid", x, y - thickness / 2, Math.max(first - x - .6, 1), thickness)));
    return {x, x2, y, details: () => details(marks[i])};
  }) ?? open.map((count, i) => ({x: frame.x((i + .5) * stretch), y: frame.y(count),
    details: () => ({title: `At ${duration(i * stretch)}`, pairs: [["most in flight", wholeNumber(count)]]})}));
  if (!lanes) {
    const steps = open.flatMap((count, i) => [i, i + 1].map(edge => [frame.x(edge * stretch), frame.y(count)]));
    frame.parts.push(polyline("faint ok", [[frame.left, frame.bottom], ...steps, [frame.right, frame.bottom]]));
  }
  return {height, parts: frame.parts, spots};
}

const thinningNote = ({marks, count}) =>
  marks.length === count ? "" : ` Only ${wholeNumber(marks.length)} of the run's ` +
  `${wholeNumber(count)} requests are drawn: the slowest, and samples of the failures and of the rest. ` +
  "The tail therefore looks denser than it is; all figures use every request.";

function timelineSection(run, details) {
  const {marks, count} = run.requests;
  if (!count) return null;
  const packed = marks.length === count && count <= 600 ? lanesOf(marks) : null;
  const lanes = packed?.every(lane => lane < kMostLanes) ? packed : null;
  const failures =
    marks.some(request => request.outcome) ? " One that gave no output stands at the time it took to end." : "";
  return section("timeline", "Request timeline",
    `Each request at its planned send time.${failures}${thinningNote(run.requests)}`,
    figure("timeline", `The ${run.focus.label} of each request over time`, width => drawLatencies(run, details, width)),
    figure("in-flight", "Requests in flight over time", width => drawInFlight(run.requests, lanes, details, width)),
    legend([...kindLegend(marks), targetLegend(run.focus.allowed),
      ...(lanes && run.streamed && marks.some(request => request.ttft != null)
      ? [[box("solid ok", 0, 2, 20, 8), "waiting for the first token"],
        [box("faint ok", 0, 2, 20, 8), "streaming"]] : [])]));
}

function drawPromptLengths(requests, {shown, label, allowed}, details, width) {
  const lengths = shown.map(request => request.read);

  const title =
    `Prompt tokens${requests.cached ? ", less those cached" : ""}${requests.estimated ? " (estimated)" : ""}`;
  const scale = linearScale(Math.max(...lengths) * 1.04, ticksFor(width), {whole: true, exact: true});
  const up = latencyScale(shown.map(request => request.ttft), allowed);
  const frame = axes(width, 290, {scale, title, write: wholeNumber}, timeAxis(up, label));
  const spots = scatter(frame, shown, request => [request.read, request.ttft], details);
  if (requests.fit) {
    const [least, most] = [Math.min(...lengths), Math.max(...lengths)];
    const points = Array.from({length: 41}, (_, i) => least + (most - least) * i / 40)
      .map(tokens => [frame.x(tokens), frame.y(requests.fit.intercept + requests.fit.slope * tokens)]);
    frame.parts.push(polyline("line fit", points.filter(([, y]) => y >= frame.top && y <= frame.bottom)));
  }
  return {height: 290, parts: [frame.parts, targetLine(frame, allowed)], spots};
}

function promptSection(run, details) {
  const {marks, phase, fit} = run.requests;
  const shown = marks.filter(request => request.phase === phase && !request.outcome && request.ttft != null);
  if (!shown.length) return null;
  const label = run.streamed ? "First token" : "Whole reply";
  const allowed = run.focus.metric === "ttft" || !run.streamed ? run.focus.allowed : null;
  let caption = fit ? `Along the line, 100 more prompt tokens add ${duration(100 * fit.slope)}.`
    : "These requests show no clear rise with the prompt's length.";
  if (thinningNote(run.requests)) caption += " Thinned like the timeline.";
  return section("prompts", `${label} against prompt length`, caption,
    figure("prompts", `${label} against prompt length`, width =>
      drawPromptLengths(run.requests, {shown, label, allowed}, details, width)),
    legend([...kindLegend(shown), targetLegend(allowed), fit && [rule("fit", 0, 6, 20, 6), "median line"]]));
}
