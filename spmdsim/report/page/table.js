// The table of collectives. Its rows, as filtered, folded and sorted, are also the order of `n` and `p` in every view.

const findingLink = (finding, label, style = "link") =>
  button(style, label, (event) => {
    event.stopPropagation();
    go({ view: "findings", finding }, { isLink: true });
  });
const flag = (c) => c.finding !== null && Object.assign(findingLink(c.finding, "⚠", "link flag"), { title: `Finding: ${data.findings[c.finding].name}` });
const total = (field) => (row) => sum(row, (c) => c[field]);
const whereOf = (row) => placeText(row[0].place, row.every((c) => c.place === row[0].place) ? row[0].place.scope : row[0].place.folded);

function fateInAWord(c) {
  const later = data.stages.finished.collectives[c.kin[0]];
  return !later ? "removed" : c.merged ? "merged" : later.kind === c.kind ? "" : later.kind;
}

/** A row is a list of collectives. A column with a `format` holds a figure, which the foot of the table adds up. */
const COLUMNS = [
  { name: "#", style: "figure", key: ([c]) => c.index },
  { name: "Collective", key: ([c]) => c.kind, cell: ([c]) => el("span", "", el("span", `mark ${hueOf(c)}`, c.kind), flag(c)) },
  { name: "Over", key: ([c]) => c.over },
  { name: "Result", style: "mono", key: ([c]) => c.type },
  { name: "Runs", key: total("runs"), format: count, cell: (row) => count(total("runs")(row)) + (row[0].count === null ? " × ?" : "") },
  { name: "Sent", key: total("sent"), format: bytes },
  { name: "Time", key: total("time"), format: seconds, needs: "seconds" },
  { name: "Exposed", key: total("exposed"), format: seconds, needs: "exposed" },
  { name: "Later", key: ([c]) => fateInAWord(c), onlyIn: "partitioned" },
  { name: "Where", style: "where", key: whereOf },
  { name: "Why", style: "why", key: ([c]) => c.why, cell: ([c]) => Object.assign(el("span", "", c.why), { title: c.why }) },
];
const columns = () => COLUMNS.filter(({ needs, onlyIn = state.stage }) => onlyIn === state.stage && (!needs || stage().collectives.every((c) => c[needs] !== null)));
const isFolded = () => (state.fold ? state.fold === "yes" : stage().collectives.length > 40);

/** The column and the direction. Unless another is chosen, a long table starts with what costs most. */
function sorting() {
  const column = columns().find(({ name }) => name === state.sort.replace(/^-/, ""));
  if (column) return [column, state.sort.startsWith("-") ? -1 : 1];
  return stage().collectives.length > 40 ? [columns().findLast(({ format }) => format), -1] : [COLUMNS[0], 1];
}

let table = { of: null, rows: [] };

function tableRows() {
  const of = JSON.stringify([state.stage, state.filter, state.fold, state.sort]);
  if (of !== table.of) {
    const [column, direction] = sorting();
    const order = new Intl.Collator("en", { numeric: true }).compare;
    const rows = [...grouped(matching(termsOf(state.filter)), (c) => (isFolded() ? `${c.group} ${c.finding} ${state.stage === "finished" || fateInAWord(c)}` : c.index)).values()];
    const keyed = rows.map((row) => [column.key(row), row]);
    keyed.sort(([a], [b]) => direction * (typeof a === "number" ? a - b : order(a, b)));
    table = { of, rows: keyed.map(([, row]) => row) };
  }
  return table.rows;
}

const rowOf = (c) => tableRows().find((row) => row.includes(c));

function collectivesView(section) {
  const PAGE = 300;
  const [body, foot] = [section.querySelector("tbody"), section.querySelector("tfoot tr")];
  const updateControls = filterControls($("controls"), $("menus"));
  const cell = (by, content) => el("td", by.format ? "figure" : by.style, content);
  let drawn;

  const heads = columns().map((by) => {
    const sort = () => {
      const [column, direction] = sorting();
      go({ sort: ((by === column ? direction > 0 : by.format) ? "-" : "") + by.name });
    };
    return Object.assign(el("th", by.format || by.style === "figure" ? "figure" : "", button("", by.name, sort)), { scope: "col" });
  });

  function draw(rows) {
    const [[column, direction], listed] = [sorting(), rows.flat()];
    columns().forEach((by, i) => (heads[i].ariaSort = by !== column ? "none" : direction > 0 ? "ascending" : "descending"));
    body.replaceChildren();
    foot.replaceChildren(...columns().map((by, i) => cell(by, i === 1 ? "Total" : by.format?.(by.key(listed)))));
    $("matches").textContent = `${count(listed.length)} of ${count(stage().collectives.length)}`;
    section.querySelector("table").hidden = !rows.length;
    $("none").hidden = rows.length > 0;
    $("none").firstChild.textContent = stage().collectives.length ? whyNone(termsOf(state.filter)) : "There are no collectives: every device works on its own shards.";
    $("reading").textContent = readingOf(termsOf(state.filter));
    $("clear").hidden = !state.filter;
    $("fold").checked = isFolded();
    if ($("filter").value !== state.filter) $("filter").value = state.filter;
    updateControls();
    drawn = rows;
  }

  /** Rows are made a page at a time, and always as far as the chosen one. */
  function extend(length) {
    const shown = columns();
    const cells = (row) => shown.map((by) => cell(by, by.cell?.(row) ?? (by.format ?? String)(by.key(row))));
    for (const row of drawn.slice(body.rows.length, length)) body.append(Object.assign(el("tr", "", ...cells(row)), { tabIndex: -1 }));
    $("more").hidden = body.rows.length === drawn.length;
  }

  function show() {
    if (drawn !== tableRows()) draw(tableRows());
    const at = drawn.indexOf(rowOf(chosen()));
    extend(PAGE * (1 + Math.floor(Math.max(at, 0) / PAGE)));
    const hadFocus = body.contains(document.activeElement);
    Object.assign(body.querySelector(".chosen") ?? {}, { className: "", tabIndex: -1 });
    if (at < 0) return undefined;
    Object.assign(body.rows[at], { className: "chosen", tabIndex: 0 }).scrollIntoView({ block: "nearest" });
    if (hadFocus) body.rows[at].focus({ preventScroll: true });
    return body.rows[at];
  }

  const pick = (at) => drawn[at] && go({ chosen: drawn[at][0].index });
  section.querySelector("thead tr").append(...heads);
  body.addEventListener("click", (event) => pick(event.target.closest("tr")?.sectionRowIndex));
  body.addEventListener("keydown", (event) => {
    const at = event.target.sectionRowIndex;
    if (at === undefined) return; // a link in the row
    const moves = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: drawn.length - 1, Enter: at };
    if (!(event.key in moves)) return;
    event.preventDefault();
    pick(moves[event.key]);
  });
  $("fold").addEventListener("change", () => go({ fold: $("fold").checked ? "yes" : "no" }));
  $("filter").addEventListener("input", () => go({ filter: $("filter").value }));
  $("filter").addEventListener("keydown", (event) => {
    if (!["Escape", "Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault(); // which would empty it
    (body.querySelector(".chosen") ?? $("tab-collectives")).focus();
  });
  $("clear").addEventListener("click", () => go({ filter: "" }));
  $("more").addEventListener("click", () => extend(body.rows.length + PAGE));
  return show;
}
