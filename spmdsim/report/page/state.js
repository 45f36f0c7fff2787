// What is shown, which is also the URL's fragment, so that reload and Back work. Only `go` changes it.

const DEFAULTS = {
  view: "overview",
  stage: data.opening,
  filter: "",
  fold: "", // "yes" or "no", once the reader has chosen
  sort: "", // a column's name, after a minus if it descends
  chosen: -1, // a collective of the stage
  line: -1, // a line of source, if that is not the chosen collective's own; it may have no collective at all
  row: "", // a line of one of the two programs, as in "device 12", if that is no collective's
  finding: -1,
  theme: "", // "light" or "dark", once the reader has chosen
  step: 0, // of propagation
  by: "line", // what the tables of memory and time add up
  from: 0, // the part of the schedule in view, in seconds; `to` is 0 for all of it
  to: 0,
};
const state = { ...DEFAULTS };
const ownsUrl = window === top; // In a notebook, the history is the notebook's.

const places = data.places.map(([label, scope, folded, phase, lines]) => ({ label, scope, folded, phase, lines }));
const placeText = (place, scope = place.scope) =>
  [place.label, scope, place.phase === "forward" ? "" : `(${place.phase})`].filter(Boolean).join(" ");

const KINDS = ["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "collective_permute", "collective_broadcast", "ragged_all_to_all", "send"];
const hueOf = ({ kind }) => `hue${KINDS.indexOf(kind)}`;
const nameOf = (c) => (c.over ? `${c.kind} over ${c.over}` : c.kind);

for (const each of Object.values(data.stages)) {
  each.collectives.forEach((c, index) => {
    Object.assign(c, each.groups[c.group], { index, place: places[c.place], sent: c.bytes * c.runs, time: c.seconds * c.runs });
  });
}
const stage = () => data.stages[state.stage];
const otherStage = () => (state.stage === "finished" ? "partitioned" : "finished");
const chosen = () => stage().collectives[state.chosen];

/** Changes the view. A link, or a change of tab or stage, is a new entry in the history. */
function go(changes, { isLink = false } = {}) {
  const isNewEntry = isLink || ["view", "stage"].some((key) => key in changes && changes[key] !== state[key]);
  if (isNewEntry) writeUrl("replaceState");
  const [before, stageBefore] = [chosen(), stage()];
  Object.assign(state, ("chosen" in changes || "line" in changes) && { line: -1, row: "" }, changes);
  if (stage() !== stageBefore && !("chosen" in changes)) {
    const removed = left?.from === stage() && !left.c.kin.length && { chosen: left.c.index, line: -1 };
    Object.assign(state, { row: "" }, before ? follow(before, stageBefore) : removed);
  } else if ("chosen" in changes) left = null;
  if (("chosen" in changes || stage() !== stageBefore) && chosen() && !rowOf(chosen())) state.filter = "";
  render();
  if (isNewEntry) writeUrl("pushState");
  else scheduleUrl();
}

let left = null; // The collective that was chosen when the stage last changed. Several may have become one.

/** Selects what a collective of the other stage became or came from. If there is none, its line is selected. */
function follow(other, from) {
  const index = left?.from === stage() && other.kin.includes(left.c.index) ? left.c.index : (other.kin[0] ?? -1);
  left = { c: other, from };
  return index < 0 ? { chosen: -1, line: other.place.lines[0] ?? -1 } : { chosen: index };
}

/** The dearest collective on a line of source, and best of all in this `place`. */
function collectiveAt(line, place) {
  const weight = (c) => [c.place === place, c.place.lines[0] === line, c.time || c.sent];
  const isHeavier = (a, b) => weight(a).map((each, i) => each - weight(b)[i]).find(Boolean) > 0;
  return stage().collectives.filter((c) => c.place.lines.includes(line)).reduce((best, c) => (!best || isHeavier(c, best) ? c : best), undefined);
}

/** Shows the line of a place, and selects its collective or none. */
function goToLine(place, changes = {}) {
  const [line] = place.lines;
  go({ view: "source", line, chosen: collectiveAt(line, place)?.index ?? -1, ...changes }, { isLink: true });
}

let urlTimer = 0;

/** Browsers refuse a stream of changes to the URL, as a held key would make. */
function scheduleUrl() {
  clearTimeout(urlTimer);
  urlTimer = setTimeout(() => writeUrl("replaceState"), 100);
}

function writeUrl(how) {
  clearTimeout(urlTimer);
  const changed = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key]);
  if (ownsUrl) history[how](null, "", `#${new URLSearchParams(changed)}`);
}

/** Whatever in the fragment makes no sense for this report is left at its default. Going back keeps the `kept`. */
function readUrl(kept) {
  clearTimeout(urlTimer);
  const given = new URLSearchParams(ownsUrl ? location.hash.slice(1) : "");
  const choices = { view: TABS, theme: ["light", "dark"], stage: Object.keys(data.stages), by: Object.keys(GROUPINGS) };
  for (const [key, usual] of Object.entries(DEFAULTS)) {
    const value = usual.constructor(given.get(key) ?? usual);
    const isValid = choices[key]?.includes(value) ?? (typeof usual === "string" || (["from", "to"].includes(key) ? Number.isFinite : Number.isInteger)(value));
    state[key] = isValid ? value : usual;
  }
  Object.assign(state, kept);
  render();
}
