// Where the finished program's memory and time go. Each view is a chart above a table that adds up to the header.

const scopeOf = (entry) => entry.place.folded || (entry.role === "argument" ? "the arguments" : "outside any scope");

/** What an entry of either table is added up by. An entry is {role, name, type, place, count, amount}. */
const GROUPINGS = {
  line: (entry) => [entry.role, entry.place.label || entry.name, entry.place.folded, entry.place.phase, entry.role === "argument" && entry.name].join("\n"),
  scope: scopeOf,
  role: (entry) => entry.role,
  op: (entry) => [entry.role, entry.name, entry.type, entry.place.label, entry.place.folded, entry.place.phase].join("\n"),
};
const NO_TIMES = "There are no times, since the default target cannot hold this mesh. Name one that can, with --target.";

/** A table of entries, largest first. Returns the function that draws it for the chosen grouping. */
function ledger(section, title, entries, { format, amountName, countName }) {
  const MOST = 200;
  const whole = sum(entries, (entry) => entry.amount);
  const choices = Object.keys(GROUPINGS).map((by) => button("chip", by, () => go({ by })));
  const heads = [amountName, "Share", "Role", "What", countName, "Where"].map((name, i) => el("th", i % 4 ? "" : "figure", name));
  const [body, foot] = [el("tbody"), el("tfoot", "", el("tr", "", el("td", "figure", format(whole)), Object.assign(el("td", "", "Total"), { colSpan: 5 })))];
  const pane = el("div", "scroll", el("table", "ledger", el("thead", "", el("tr", "", ...heads)), body, foot));
  section.append(el("div", "bar", el("h2", "", title), Object.assign(el("span", "field", el("span", "muted", "by"), ...choices), { role: "group", ariaLabel: "Add up by" })), pane);

  const added = (listed, by) => {
    const groups = [...grouped(listed, GROUPINGS[by])].map(([key, same]) => ({ key, same, amount: sum(same, (entry) => entry.amount) }));
    return groups.sort((a, b) => b.amount - a.amount);
  };

  function row({ same, amount }, role, what, where) {
    const bar = el("span", same.every((entry) => entry.role === "exposed") ? "share exposed" : "share");
    bar.style.width = `${(80 * amount) / whole}px`;
    const cells = [el("td", "figure", format(amount)), el("td", "", bar, `${((100 * amount) / whole).toFixed(1)}%`), el("td", "", role), el("td", "where", ...what)];
    return el("tr", "", ...cells, el("td", "figure", count(sum(same, (entry) => entry.count))), el("td", "where", ...where));
  }

  /** Of entries on one line: the largest of them, and how many other sorts there are. */
  function lineRow(group) {
    const sorts = added(group.same, "op");
    const { role, name, type, place, action } = sorts[0].same[0];
    const flagged = group.same.map((entry) => entry.collective).find((c) => c && c.finding !== null);
    const what = [action ? button("link", name, action) : name, " ", el("span", "mono muted", type), sorts.length > 1 && el("span", "muted", ` and ${count(sorts.length - 1)} more`), flagged && flag(flagged)];
    const where = [role === "argument" && place.label && el("span", "muted", "first read at "), placeLink(place), ` ${placeText({ ...place, label: "" }, place.folded)}`];
    return row(group, role, what, where);
  }

  /** A row that is named for its scope or role, and opens to show its lines. */
  function openingRow(group) {
    const lines = added(group.same, "line");
    let inner = [];
    const toggle = button("link opener", group.key, () => {
      inner.forEach((each) => each.remove());
      inner = inner.length ? [] : limited(lines, lineRow).map((each) => Object.assign(each, { className: "inner" }));
      made.after(...inner);
      toggle.ariaExpanded = inner.length > 0;
    });
    toggle.ariaExpanded = false;
    const roles = added(group.same, "role").map(({ key }) => key).join(", ");
    const made = row(group, drawn === "role" ? toggle : roles, drawn === "role" ? [] : [toggle], [el("span", "muted", counted(lines.length, "line"))]);
    return made;
  }

  function limited(groups, rowOf) {
    const rest = groups.slice(MOST);
    const others = { same: rest.flatMap((group) => group.same), amount: sum(rest, (group) => group.amount) };
    return [...groups.slice(0, MOST).map(rowOf), ...(rest.length ? [row(others, "", [`${count(rest.length)} smaller rows`], [])] : [])];
  }

  let drawn;
  return () => {
    if (drawn !== state.by) {
      drawn = state.by;
      for (const choice of choices) choice.ariaPressed = choice.textContent === drawn;
      body.replaceChildren(...limited(added(entries, drawn), ["scope", "role"].includes(drawn) ? openingRow : lineRow));
    }
    return choices.find((choice) => choice.textContent === drawn);
  };
}

/** Both views are of what the target runs. For the other stage this says so, and returns the view's `show`. */
function onlyFinished(section, what) {
  if (state.stage === "finished") return null;
  const link = button("link", "Show the finished program", () => go({ stage: "finished" }));
  section.append(el("p", "empty", `${what} is estimated for the program that the target runs, after the later passes. `, link));
  return () => link;
}

/** An SVG as wide as the section, with a line of text beneath for what the pointer is on. `draw(width)` fills it. */
function chart(section, label, height, draw) {
  const svg = shape("svg", "chart", { role: "img", "aria-label": label, width: "100%", height });
  const readout = el("p", "readout");
  const redraw = () => svg.clientWidth && svg.replaceChildren(...draw(svg.clientWidth).filter(Boolean));
  section.append(svg, readout);
  new ResizeObserver(redraw).observe(svg);
  return { svg, readout, redraw };
}

/** About `most` round numbers from `low` to `high`, in multiples of `unit`. */
function ticks(low, high, most, unit = 1) {
  const rough = (high - low) / unit / most;
  const step = unit * [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  return range(most + 1).map((i) => (Math.ceil(low / step) + i) * step).filter((tick) => tick <= high);
}

const [LEFT, RIGHT] = [84, 20];

function memoryView(section) {
  const instead = onlyFinished(section, "Memory");
  if (instead) return instead;
  const { peak, curve, kernels, alive } = data.memory;
  const capacity = data.chip?.memory ?? Infinity;
  const isNear = capacity < 4 * peak;
  const [TOP, BOTTOM, most] = [14, 178, 1.12 * Math.max(peak, isNear ? capacity : 1)];
  const y = (size) => BOTTOM - ((BOTTOM - TOP) * size) / most;
  const highest = curve.reduce((best, point, i) => (point[1] > curve[best][1] ? i : best), 0);

  function draw(width) {
    const x = (i) => LEFT + ((width - LEFT - RIGHT) * i) / Math.max(curve.length, 1);
    const level = (size, className) => shape("line", className, { x1: LEFT, x2: width - RIGHT, y1: y(size), y2: y(size) });
    const isLate = highest > curve.length / 2;
    const levels = ticks(0, most, 5, 1024 ** Math.floor(Math.log2(most) / 10));
    return [
      isNear && shape("rect", "over", { x: LEFT, y: TOP, width: width - LEFT - RIGHT, height: y(capacity) - TOP }),
      ...levels.flatMap((size) => [level(size, ""), shape("text", "end", { x: LEFT - 8, y: y(size) + 4 }, bytes(size))]),
      shape("path", "curve", { d: `M${LEFT} ${BOTTOM}${curve.map(([, size], i) => `V${y(size)}H${x(i + 1)}`).join("")}V${BOTTOM}` }),
      level(data.memory.arguments, "dashed"),
      shape("text", "middle on", { x: x(curve.length / 2), y: y(data.memory.arguments) + (y(data.memory.arguments) > BOTTOM - 16 ? -4 : 13) }, `arguments, ${bytes(data.memory.arguments)}`),
      isNear && level(capacity, "capacity"),
      data.chip && shape("text", "strong", { x: LEFT + 4, y: isNear ? y(capacity) - 5 : TOP + 2 }, `${data.chip.name} gives ${bytes(capacity)}${isNear ? "" : ", far above this chart"}`),
      shape("circle", "ring", { cx: x(highest + 0.5), cy: y(peak), r: 5 }),
      shape("text", isLate ? "strong end" : "strong", { x: x(highest + 0.5) + (isLate ? -9 : 9), y: y(peak) + (highest < curve.length / 4 ? 14 : -5) }, `peak, ${bytes(peak)}`),
      shape("text", "middle", { x: x(curve.length / 2), y: BOTTOM + 15 }, `${counted(kernels, "kernel")} in running order, with one iteration of each loop`),
    ];
  }

  const { svg, readout } = chart(section, `Memory on one device over the step, with a peak of ${bytes(peak)}`, BOTTOM + 20, draw);
  const pointAt = (event) => curve[Math.floor((curve.length * (event.offsetX - LEFT)) / (svg.clientWidth - LEFT - RIGHT))];
  const describe = (point, start = "") => point && readout.replaceChildren(`${start}${bytes(point[1])} during the ${point[2]} `, placeLink(places[point[3]], placeText(places[point[3]])));
  svg.addEventListener("pointermove", (event) => describe(pointAt(event)));
  svg.addEventListener("pointerleave", () => describe(curve[highest], "The peak: "));
  svg.addEventListener("click", () => readout.querySelector("button")?.click());
  describe(curve[highest], "The peak: ");
  const entries = alive.map(([role, name, type, place, count, amount]) => ({ role, name, type, place: places[place], count, amount }));
  return ledger(section, "Alive at the peak", entries, { format: bytes, amountName: "Size", countName: "Arrays" });
}

/** The events of every iteration. A loop of more than can be drawn keeps its first, and a `gap` for the others. */
function unrolled(events, loops) {
  const MOST = 60000;
  let bars = events.map((event) => ({ event, start: event.start }));
  const gaps = [];
  for (const loop of loops.toReversed()) {
    const slack = loop.seconds * 1e-9;
    const inside = (bar) => bar.start >= loop.start - slack && bar.start < loop.start + loop.seconds - slack;
    const copies = (items) => range(Math.max(loop.iterations - 1, 0)).flatMap((i) => items.map((item) => ({ ...item, start: item.start + (i + 1) * loop.seconds })));
    const [once, inner] = [bars.filter(inside), gaps.filter(inside)];
    if (bars.length + (once.length + inner.length + 1) * loop.iterations > MOST) {
      gaps.push({ start: loop.start + loop.seconds, seconds: loop.seconds * (loop.iterations - 1), iterations: loop.iterations - 1 });
    } else {
      bars = bars.concat(copies(once));
      gaps.push(...copies(inner));
    }
  }
  return { bars, gaps };
}

function scheduleView(section) {
  if (!data.schedule) section.append(el("p", "empty", NO_TIMES));
  const instead = data.schedule ? onlyFinished(section, "The schedule") : () => section;
  if (instead) return instead;
  const whole = data.schedule.seconds || 1e-9;
  const events = data.schedule.events.map(([name, stream, start, seconds, lasts, exposed, waited, runs, place, moved]) => {
    const collectives = moved.map((index) => stage().collectives[index]);
    const hue = collectives.length ? hueOf(collectives[0]) : stream === "compute" ? places[place].phase : "hue6";
    return { name, stream, start, seconds, lasts, exposed, waited, runs, place: places[place], collectives, hue };
  });
  const loops = data.schedule.loops.map(([start, seconds, iterations, place]) => ({ start, seconds, iterations, place: places[place] }));
  const { bars, gaps } = unrolled(events, loops);
  const lanes = ["compute", "exposed", "links", ...(events.some((event) => event.stream === "host") ? ["host"] : [])];
  const LANE = 26;
  const top = (lane) => 20 + LANE * lanes.indexOf(lane);
  // Computation waits for a collective until that ends, so it stands still for its last part.
  const spans = bars.flatMap(({ event, start }) => [
    { event, lane: event.stream, hue: event.hue, start, end: start + event.lasts },
    ...(event.waited ? [{ event, lane: "exposed", hue: "exposed", start: start + event.seconds - event.waited, end: start + event.seconds }] : []),
  ]);
  const inView = () => (state.from >= 0 && state.to > state.from ? [state.from, state.to] : [0, whole]);
  const timeAt = (event) => inView()[0] + ((inView()[1] - inView()[0]) * (event.offsetX - LEFT)) / (svg.clientWidth - LEFT - RIGHT);

  function zoom(from, to) {
    const length = Math.min(Math.max(to - from, whole * 1e-7), whole);
    const start = Math.min(Math.max(from, 0), whole - length);
    go(length < whole ? { from: start, to: start + length } : { from: 0, to: 0 });
  }

  function draw(width) {
    const [from, to] = inView();
    const x = (time) => LEFT + (width - LEFT - RIGHT) * Math.min(Math.max((time - from) / (to - from), 0), 1);
    const outline = ({ lane, start, end }, least = 0) => `M${x(start)} ${top(lane)}H${Math.max(x(end) - (x(end) - x(start) > 8), x(start) + least)}v${LANE - 4}H${x(start)}z`;
    const visible = spans.filter((span) => span.end > from && span.start < to);
    const named = visible.filter((span) => span.lane !== "exposed" && x(span.end) - x(span.start) > 6.5 * span.event.name.length);
    const bottom = top(lanes.at(-1)) + LANE - 4;
    const offset = to - from < from / 10 ? from : 0; // Far from the start, three digits would not tell the ticks apart.
    return [
      ...lanes.flatMap((lane) => [shape("path", "idle", { d: outline({ lane, start: from, end: to }) }), shape("text", "end", { x: LEFT - 8, y: top(lane) + 15 }, lane)]),
      ...ticks(from - offset, to - offset, 8).flatMap((time) => [
        shape("line", "", { x1: x(time + offset), x2: x(time + offset), y1: 15, y2: bottom }),
        shape("text", "middle", { x: x(time + offset), y: 11 }, offset && time ? `+${seconds(time)}` : seconds(time + offset)),
      ]),
      ...[...grouped(visible, (span) => span.hue)].map(([hue, same]) => shape("path", `busy ${hue}`, { d: same.map((span) => outline(span)).join("") })),
      ...named.map((span) => shape("text", "on", { x: x(span.start) + 4, y: top(span.lane) + 15 }, span.event.name)),
      ...gaps.filter((gap) => x(gap.start + gap.seconds) - x(gap.start) > 140).map((gap) => shape("text", "middle", { x: (x(gap.start) + x(gap.start + gap.seconds)) / 2, y: top("compute") + 15 }, `${count(gap.iterations)} more iterations`)),
      shape("path", "ring", { d: visible.filter((span) => span.lane === "links" && span.event.collectives.includes(chosen())).slice(0, 1).map((span) => outline(span, 2)).join("") }),
      brush,
    ];
  }

  const scale = (by) => () => {
    const [[from, to], focus] = [inView(), events.find((event) => event.collectives.includes(chosen()))?.start];
    const middle = focus >= from && focus < to ? focus : (from + to) / 2;
    zoom(middle - (by * (to - from)) / 2, middle + (by * (to - from)) / 2);
  };
  const longLoops = loops.filter((loop) => loop.iterations > 1).sort((a, b) => b.seconds * b.iterations - a.seconds * a.iterations).slice(0, 3);
  const zooms = [
    button("", "Zoom in", scale(1 / 3)),
    button("", "Zoom out", scale(3)),
    button("", "Whole step", () => zoom(0, whole)),
    ...longLoops.map((loop) => Object.assign(button("", `1 of ${count(loop.iterations)} iterations, ${loop.place.phase}`, () => zoom(loop.start, loop.start + loop.seconds)), { title: placeText(loop.place) })),
  ];
  const legend = new Map(events.map((event) => [event.hue, event.collectives[0]?.kind ?? (event.stream === "compute" ? event.hue : event.name)]));
  const swatches = [...legend, ["exposed", "nothing is computed"]].map(([hue, name]) => el("span", `swatch ${hue}`, name));
  section.append(el("div", "bar", ...zooms, el("span", "bar legend", ...swatches)));
  const brush = shape("rect", "brush", { y: 18, height: LANE * lanes.length, width: 0 });
  const { svg, readout, redraw } = chart(section, "The step over time: computation, exposed communication, and the links", top(lanes.at(-1)) + LANE, draw);
  const hint = () => readout.replaceChildren("Drag across the chart to zoom. Click a collective to select it, or a kernel to go to its line.");
  const eventAt = (event) => spans.find((span) => span.lane === lanes[Math.floor((event.offsetY - 20) / LANE)] && span.start <= timeAt(event) && timeAt(event) < span.end)?.event;
  let pressed = null;
  svg.addEventListener("pointerdown", (event) => {
    pressed = { x: event.offsetX, time: timeAt(event) };
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    const under = eventAt(event);
    if (pressed) Object.entries({ x: Math.min(pressed.x, event.offsetX), width: Math.abs(pressed.x - event.offsetX) }).forEach((entry) => brush.setAttribute(...entry));
    if (!under) return hint();
    readout.replaceChildren(`${under.name}, ${seconds(under.seconds)}${under.stream === "compute" ? "" : `, of which ${seconds(under.exposed)} exposed`}: ${placeText(under.place)}`);
  });
  svg.addEventListener("pointerup", (event) => {
    const [start, under] = [pressed, eventAt(event)];
    pressed = null;
    brush.setAttribute("width", 0);
    if (start && Math.abs(start.x - event.offsetX) > 4) zoom(Math.min(start.time, timeAt(event)), Math.max(start.time, timeAt(event)));
    else if (under?.collectives.length) go({ chosen: under.collectives[0].index });
    else if (under?.place.lines.length) goToLine(under.place);
  });
  hint();

  const entries = events.flatMap(({ name, stream, seconds, exposed, runs, place, collectives }) => {
    if (!collectives.length) return [{ role: stream === "compute" ? "compute" : "exposed", name, type: "", place, count: runs, amount: (stream === "compute" ? seconds : exposed) * runs }];
    return collectives.map((c) => ({ role: "exposed", name: nameOf(c), type: c.type, place: c.place, count: c.runs, amount: c.exposed, collective: c, action: () => go({ view: "collectives", chosen: c.index }) }));
  });
  const showLedger = ledger(section, "Where the step goes", entries.filter((entry) => entry.amount), { format: seconds, amountName: "Time", countName: "Runs" });
  let shown = chosen();
  return () => {
    const [[from, to], event] = [inView(), chosen() !== shown && events.find((each) => each.collectives.includes(chosen()))];
    shown = chosen();
    const isInView = (span) => span.event === event && span.end > from && span.start < to;
    if (event && !spans.some(isInView)) zoom(event.start - (to - from) / 3, event.start + (2 * (to - from)) / 3);
    redraw();
    return showLedger();
  };
}
