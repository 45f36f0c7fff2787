// What the views are built from. Users' text only ever becomes text nodes: nothing here parses HTML.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

/** An element with the given classes. Children that are strings become text, and empty ones are dropped. */
function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child));
  return node;
}

/** The same for SVG, where all else is an attribute. */
function shape(tag, className, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries({ class: className, ...attributes })) node.setAttribute(name, value);
  node.append(...children.filter((child) => child));
  return node;
}

function button(className, label, action) {
  const node = el("button", className, label);
  node.addEventListener("click", action);
  return node;
}

/** A picture that fills the window when it is chosen. `make()` draws it. */
function enlargeable(make) {
  const node = button("zoom", make(), () => {
    $("enlarged").lastChild.replaceChildren(make());
    $("enlarged").showModal();
  });
  return Object.assign(node, { title: "Enlarge" });
}

const picture = ({ src, alt, width }) => enlargeable(() => Object.assign(el("img"), { src, alt, width }));

/** Scrolls `pane` until `node` is in its middle, unless it is already well in view. */
function reveal(node, pane) {
  const [inner, outer] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
  const STICKY = 32;
  if (inner.top < outer.top + STICKY || inner.bottom > outer.top + pane.clientHeight) {
    pane.scrollTop += inner.top - outer.top - Math.max((pane.clientHeight - inner.height) / 2, STICKY);
  }
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const longest = (texts) => texts.reduce((most, text) => Math.max(most, text.length), 0);
const range = (length) => Array.from({ length }, (_, i) => i);
const count = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

// As Python rounds, so that a total reads the same here as in the header.
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, maximumFractionDigits: 0, roundingPriority: "morePrecision", roundingMode: "halfEven" });

function scaled(amount, step, units) {
  let power = 0;
  for (; amount >= step - 0.5 && power < units.length - 1; power++) amount /= step;
  return `${threeDigits.format(amount)} ${units[power]}`;
}
const bytes = (n) => scaled(n, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const seconds = (s) => (s ? scaled(s * 1e9, 1000, ["ns", "µs", "ms", "s"]) : "0 s");

/** A list box of any length, of which only the rows in view exist. `fill(row, i)` draws one; `pick(i)` hears a choice. */
class LongList {
  static ROW = 20;

  constructor(node, length, characters, fill, pick) {
    Object.assign(this, { node, length, fill, pick, chosen: -1, sheet: el("div") });
    Object.assign(node, { className: "list mono", tabIndex: 0, role: "listbox" });
    Object.assign(this.sheet.style, { height: `${length * LongList.ROW}px`, width: `calc(${characters}ch + 100px)` });
    node.append(this.sheet);
    node.addEventListener("scroll", () => this.draw());
    node.addEventListener("keydown", (event) => this.key(event));
    node.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      if (row && getSelection().isCollapsed) pick(Number(row.dataset.index));
    });
    new ResizeObserver(() => this.draw()).observe(node);
  }

  key(event) {
    const page = Math.floor(this.node.clientHeight / LongList.ROW) - 1;
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (!(event.key in moves) || !this.length) return;
    event.preventDefault();
    this.pick(Math.min(Math.max(this.chosen + moves[event.key], 0), this.length - 1));
  }

  /** Selects row `i`, or none for -1, and brings it into view. */
  choose(i) {
    this.chosen = i;
    const { node } = this;
    const top = i * LongList.ROW;
    if (i >= 0 && (top < node.scrollTop || top + LongList.ROW > node.scrollTop + node.clientHeight)) {
      node.scrollTop = top - node.clientHeight / 2;
    }
    node.setAttribute("aria-activedescendant", i < 0 ? "" : `${node.id}-${i}`);
    this.draw();
  }

  draw() {
    const first = Math.max(Math.floor(this.node.scrollTop / LongList.ROW) - 8, 0);
    const rows = Math.min(Math.ceil(this.node.clientHeight / LongList.ROW) + 16, this.length - first);
    this.sheet.replaceChildren(...range(Math.max(rows, 0)).map((offset) => this.row(first + offset)));
  }

  row(i) {
    const row = Object.assign(el("div", "row"), { id: `${this.node.id}-${i}`, role: "option" });
    row.dataset.index = i;
    row.style.top = `${i * LongList.ROW}px`;
    row.setAttribute("aria-selected", i === this.chosen);
    this.fill(row, i);
    return row;
  }
}

/** The user's source with an empty margin. `rows` has the lines that made ops, by id. */
class SourceView {
  constructor(node) {
    Object.assign(this, { node, rows: new Map(), chosen: null });
    for (const file of data.files) {
      const code = el("div", "code mono");
      for (const [number, text, id] of file.lines) {
        const row = el("div", id < 0 ? "line context" : "line", el("span", "margin"));
        row.append(el("span", "number", number ? String(number) : "⋮"), el("span", "text", text));
        if (id >= 0) this.rows.set(id, Object.assign(row, { tabIndex: -1 }));
        code.append(row);
      }
      node.append(el("div", "file", el("h3", "", file.path, !file.found && " (not found, so only its line numbers are shown)"), code));
    }
  }

  margin(id) {
    return this.rows.get(id).firstChild;
  }

  choose(id) {
    this.chosen?.classList.remove("chosen");
    this.chosen = this.rows.get(id);
    this.chosen?.classList.add("chosen");
    if (this.chosen) reveal(this.chosen, this.node);
    return this.chosen;
  }
}
