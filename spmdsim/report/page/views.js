// A view is a function that fills its section, when that is first opened for a stage, and returns `show()`.
// That brings the section up to date with `state`, and returns the element that should have the focus if it is lost.

const typeMark = (type, plain) => el("span", plain ? "mark open" : `mark ${data.types[type][1]}`, data.types[type][0]);

/** The name of a place, as a link to its line if it has one. */
function placeLink(place, text = place.label) {
  return place.lines.length ? button("link", text, () => goToLine(place)) : el("span", "muted", text);
}

/** Makes the margins within `node` as wide as the longest of these types needs, and returns that in characters. */
function fitMargin(node, types) {
  const width = Math.min(longest([...new Set(types)].filter((type) => type >= 0).map((type) => data.types[type][0])), 44) + 4;
  node.style.setProperty("--margin", `${width}ch`);
  return width;
}

/** A line of MLIR with the arguments' names, and without what its mark says: the dialect, the sharding and the types. */
const shortForm = (line) =>
  line
    .replace(/ : \([^:]*\) -> \([^:]*\)$/, "")
    .replace(/(, )?\b(sdy\.sharding|sharding) = #sdy\.sharding(_per_value)?<.*>(?=\}$)/, "")
    .replace(/channel_handle = #stablehlo\.channel_handle<[^>]*>,? ?|\w+ = \[\],? ?|precision_config = \[[^\]]*DEFAULT>\],? ?/g, "")
    .replace(/ \(\{ \^bb0\([^)]*\): %\d+ = "stablehlo\.(\w+)".*?\}\)/, " applies $1")
    .replace(/ \^bb0\((.*)\):$/, (_, args) => ` ${args.match(/%\d+/g)?.join(", ") ?? ""}`)
    .replace(/dot_dimension_numbers = #stablehlo\.dot<([^>]*)>/, (_, dims) => dims.replaceAll("_dimensions", ""))
    .replace(/array<i\d+:? ?([^>]*)>/g, "[$1]")
    .replace(/#stablehlo<\w+ (\w+)>/g, "$1")
    .replace(/ : (i32|i64|tensor<[^>]*>)|#stablehlo\.\w+|(, )(?=[>}])/g, "")
    .replace(/"(?:stablehlo\.|func\.)?([\w.]+)"\(([^)]*)\)/, "$1 $2")
    .replace(/ \{\}$/, "")
    .replace(/%arg(\d+)/g, (name, i) => (/^argument \d+$/.test(data.arguments[i]) ? name : (data.arguments[i] ?? name)));

function sourceView(section) {
  if (!data.files.length) {
    section.append(el("p", "empty", "This program has no source lines. Save it with as_text(debug_info=True) to keep them."));
  }
  const view = new SourceView(section);
  const marks = stage().collectives.flatMap((c) => c.place.lines.map((line, depth) => ({ c, line, via: depth > 0 })));
  // A caller gets one dashed mark for all that happens beneath it.
  const buttons = [...grouped(marks, (m) => `${m.line} ${m.via || nameOf(m.c) + m.c.place.phase}`).values()].map((same) => {
    const [[{ c, line, via }], listed] = [same, same.map((m) => m.c)];
    const prefix = (c.place.phase === "forward" ? "" : `${c.place.phase}: `) + (same.length > 1 ? `${count(same.length)} × ` : "");
    const what = via ? `${count(same.length)} inside` : prefix + nameOf(c);
    const time = data.chip ? `, ${seconds(sum(listed, (each) => each.time))}` : "";
    const next = () => go({ chosen: listed[(listed.indexOf(chosen()) + 1) % listed.length].index, line });
    const mark = button(via ? "mark via" : `mark ${hueOf(c)}`, `${what}, ${bytes(sum(listed, (each) => each.sent))}${time}`, next);
    view.margin(line).append(el("span", "", mark, flag(listed.find((each) => each.finding !== null) ?? c)));
    return [mark, via ? [] : listed];
  });
  const computed = grouped(data.overview?.lines ?? [], ([place]) => places[place].lines[0]);
  for (const [line, row] of view.rows) {
    const time = sum(computed.get(line) ?? [], ([, , , computing]) => computing);
    if (time >= 0.005 * data.schedule?.seconds) view.margin(line).prepend(el("span", "mark work", `computes ${seconds(time)}, ${percent(time / data.schedule.seconds)}`));
    const pick = () => go({ line, chosen: collectiveAt(line)?.index ?? -1 });
    row.addEventListener("click", (event) => !event.target.closest("button") && getSelection().isCollapsed && pick());
  }
  return () => {
    for (const [mark, listed] of buttons) mark.classList.toggle("current", listed.includes(chosen()));
    return view.choose(state.line >= 0 ? state.line : chosen()?.place.lines[0]);
  };
}

/** Lines of the two programs are linked when they belong to the same annotated op. */
function programsView(section) {
  const [{ collectives, device }, { propagation }] = [stage(), data];
  const programs = { annotated: propagation.annotated, device };
  const collectiveIn = new Map(collectives.map((c) => [c.row, c]));
  const madeFor = grouped(collectives, (c) => device.op[c.row]);
  const moves = (name, i) => (name === "device" ? collectiveIn.get(i) : programs.annotated.op[i] >= 0 && madeFor.get(programs.annotated.op[i])?.[0]);
  let [op, shown] = [-1, null];
  const list = (name) => {
    const { head, tail, tails, type, op: ops } = programs[name];
    const text = head.map((start, i) => start + tails[tail[i]]);
    const fill = (row, i) => {
      const c = moves(name, i);
      if (c) row.classList.add("moves", hueOf(c));
      if (op >= 0 && ops[i] === op) row.classList.add("twin");
      const short = c && name === "device" ? shortForm(text[i]).replace(/( \{|$)/, (end) => (c.over ? ` over ${c.over}${end}` : end)) : shortForm(text[i]);
      const slot = el("span", "slot", type[i] >= 0 && typeMark(type[i], name === "device"));
      row.append(el("span", "number", String(i + 1)), slot, $("full").checked ? text[i] : short);
    };
    return new LongList($(name), text.length, longest(text) + fitMargin($(name), type), fill, (i) => pick(name, i));
  };
  const lists = { annotated: list("annotated"), device: list("device") };

  function link(name, i) {
    const other = name === "device" ? "annotated" : "device";
    op = programs[name].op[i] ?? -1;
    lists[name].choose(i);
    lists[other].choose(op < 0 ? -1 : programs[other].op.indexOf(op));
  }

  const pick = (name, i) => go({ chosen: moves(name, i)?.index ?? -1, row: `${name} ${i}`, line: moves(name, i) ? -1 : (propagation.lines[programs[name].op[i]] ?? -1) });

  /** The row that was picked, or else that of the chosen collective, or else the first of the chosen line. */
  function wanted() {
    const [name, i] = state.row.split(" ");
    if (Object.hasOwn(programs, name) && i in programs[name].op) return [name, Number(i)];
    return chosen() ? ["device", chosen().row] : ["annotated", programs.annotated.op.findIndex((each) => state.line >= 0 && propagation.lines[each] === state.line)];
  }

  $("full").addEventListener("change", () => Object.values(lists).forEach((each) => each.draw()));
  return () => {
    if (String(wanted()) !== shown) link(...wanted());
    shown = String(wanted());
    return $("device");
  };
}

function findingCard(finding, i) {
  const [place, own] = [places[finding.place], stage().collectives.filter((c) => c.finding === i)];
  const show = () => go({ view: "collectives", filter: `finding:${finding.name}`, chosen: own[0].index });
  const where = placeLink(place, placeText(place, place.folded) || finding.argument);
  const head = el("h3", "", el("span", "", finding.name), where, own.length && button("link", counted(own.length, "collective"), show), el("span", "muted", finding.cost));
  return Object.assign(el("div", "card", head, el("p", "", finding.message), el("p", "", el("b", "", "Fix: "), finding.fix), el("p", "muted", finding.saving)), { tabIndex: -1 });
}

function findingsView(section) {
  const cards = data.findings.map(findingCard);
  section.append(...(cards.length ? cards : [el("p", "empty", "No waste that matters was found.")]));
  for (const caveat of data.caveats) section.append(el("div", "card caveat", el("h3", "", "Caveat"), el("p", "", caveat)));
  return () => {
    cards.forEach((card, i) => card.classList.toggle("chosen", i === state.finding));
    cards[state.finding]?.scrollIntoView({ block: "nearest" });
    return cards[state.finding] ?? section;
  };
}

/** A heat map, with a row for each sender and a column for each receiver. */
function trafficMap({ run, bytes: sent }) {
  const most = Math.max(...sent.flat());
  const [side, every] = [Math.min(Math.floor(400 / sent.length), 36), Math.ceil(sent.length / 16)];
  const name = (i) => (run > 1 ? `devices ${i * run} to ${(i + 1) * run - 1}` : `device ${i}`);
  const cells = sent.flatMap((row, i) =>
    row.map((size, j) => {
      const at = { x: 40 + j * side, y: 20 + i * side, width: side - 1, height: side - 1, "fill-opacity": size ? 0.15 + (0.85 * size) / most : 1 };
      return shape("rect", size ? "sent" : "idle", at, shape("title", "", {}, `From ${name(i)} to ${name(j)}: ${bytes(size)}`));
    }),
  );
  const numbers = range(sent.length).filter((i) => i % every === 0).flatMap((i) => [
    shape("text", "end", { x: 34, y: 24 + (i + 0.5) * side }, String(i * run)),
    shape("text", "middle", { x: 40 + (i + 0.5) * side, y: 13 }, String(i * run)),
  ]);
  const [width, height] = [50 + sent.length * side, 26 + sent.length * side];
  const map = shape("svg", "chart", { role: "img", "aria-label": "The bytes that each device sends to each other one", width, height, viewBox: `0 0 ${width} ${height}` }, ...cells, ...numbers);
  const caption = most ? `Sent from each row's ${run > 1 ? `${run} devices` : "device"} to each column's. The strongest colour is ${bytes(most)}.` : "No device sends anything.";
  return el("figure", "", el("figcaption", "", caption), enlargeable(() => map.cloneNode(true)));
}

function picturesView(section) {
  section.append(el("figure", "", picture(stage().dataflow)), trafficMap(stage().traffic));
  return () => section;
}
