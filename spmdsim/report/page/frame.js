// The header, the tabs, the selected collective, the keys and the theme.

const VIEWS = {
  overview: overviewView,
  source: sourceView,
  collectives: collectivesView,
  programs: programsView,
  propagation: propagationView,
  findings: findingsView,
  memory: memoryView,
  schedule: scheduleView,
  pictures: picturesView,
};
const TABS = Object.keys(VIEWS);
const SELECTING = ["source", "collectives", "programs", "schedule"];
const blanks = TABS.map((name) => $(name).cloneNode(true));
let built = { stage: null, views: {} };

function render() {
  const hadFocus = document.activeElement !== document.body;
  if (built.stage !== stage()) showStage();
  const isOnALine = !chosen() && (state.line >= 0 || state.row !== "");
  if (!isOnALine && !rowOf(chosen())) state.chosen = tableRows()[0]?.[0].index ?? -1;
  const isDark = state.theme ? state.theme === "dark" : prefersDark.matches;
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  $("theme").ariaPressed = isDark;
  for (const name of TABS) {
    $(name).hidden = name !== state.view;
    Object.assign($(`tab-${name}`), { ariaSelected: name === state.view, tabIndex: name === state.view ? 0 : -1 });
  }
  // The schedule needs the room, and has its own line for what is selected.
  $("inspector").hidden = !(stage().collectives.length && SELECTING.includes(state.view));
  $("inspector").classList.toggle("brief", state.view === "schedule" || !chosen());
  if (chosen()) inspect(chosen());
  else inspectNothing();
  const target = (built.views[state.view] ??= VIEWS[state.view]($(state.view)))() ?? $(`tab-${state.view}`);
  const isLost = document.activeElement === document.body || !document.activeElement.checkVisibility();
  if (hadFocus && isLost) target.focus({ preventScroll: true });
}

function showStage() {
  const [{ about, totals, collectives }, { findings }] = [stage(), data];
  built = { stage: stage(), views: {} };
  for (const blank of blanks) $(blank.id).replaceWith(blank.cloneNode(true));
  for (const name of Object.keys(data.stages)) $(`stage-${name}`).ariaPressed = name === state.stage;
  $("about").textContent = `${data.about} ${about}${data.placement ? ` Times and memory are estimates for ${data.placement}.` : ""}`;
  $("totals").replaceChildren(...totals.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value))));
  $("tab-collectives").lastChild.textContent = count(collectives.length);
  $("tab-findings").lastChild.textContent = count(findings.length);
}

function inspect(c) {
  const [rows, each] = [tableRows(), c.count === 1 ? "" : " each time"];
  const time = c.seconds === null ? "" : `, about ${seconds(c.seconds)}${each}`;
  const where = state.view === "source" ? placeText(c.place) : placeLink(c.place, placeText(c.place));
  $("chosen").replaceChildren(el("span", `mark ${hueOf(c)}`, nameOf(c)), flag(c) || "", ` ${c.type} `, el("span", "muted", `#${c.index}${time} `, where));
  $("rank").textContent = `row ${count(rows.indexOf(rowOf(c)) + 1)} of ${count(rows.length)}${state.filter ? ", filtered" : ""}`;
  $("details").replaceChildren(...c.explanation.map((line) => el("p", "", data.sentences[line])));
  $("fate").replaceChildren(...fateOf(c), ...(c.finding === null ? [] : [" This is avoidable: ", findingLink(c.finding, data.findings[c.finding].name), "."]));
  $("exchange").replaceChildren(...(c.picture === null ? [] : [picture(data.exchanges[c.picture])]));
  $("previous").disabled = $("next").disabled = rows.length < 2;
}

/** What the later passes do to a collective, or have done. Nothing if they leave it as it is. */
function fateOf(c) {
  const isFinished = state.stage === "finished";
  const kin = c.kin.map((index) => data.stages[otherStage()].collectives[index]);
  if (!kin.length) return [isFinished ? "A later pass made it." : "A later pass removes it: the finished program does not have it."];
  const isSame = (other) => nameOf(other) === nameOf(c) && other.type === c.type && other.runs === c.runs;
  if (kin.length === 1 && isSame(kin[0]) && !c.merged) return [];
  const link = (other) => button("link", `${nameOf(other)} ${other.type} #${other.index}`, () => go({ stage: otherStage(), chosen: other.index }));
  const start = isFinished ? "The partitioner wrote it as " : c.merged ? "A later pass merges it into " : "The later passes make it ";
  return [start, ...kin.slice(0, 4).flatMap((other, i) => [i ? " and " : "", link(other)]), kin.length > 4 ? ` and ${count(kin.length - 4)} more.` : "."];
}

function inspectNothing() {
  const gone = left && left.from !== stage() && !left.c.kin.length && left.c;
  const fate = state.stage === "finished" ? "A later pass has removed" : "A later pass makes";
  $("chosen").replaceChildren(el("span", "muted", gone ? `${fate} the ${nameOf(gone)} ${gone.type}.` : "This line has no collective."));
  for (const id of ["rank", "fate", "details", "exchange"]) $(id).replaceChildren();
  $("previous").disabled = $("next").disabled = !tableRows().length;
}

function step(by) {
  const rows = tableRows();
  const at = chosen() ? rows.indexOf(rowOf(chosen())) + by : Math.min(by, 0);
  if (state.view === "propagation") $(by > 0 ? "forward" : "back").click();
  else if (!$("inspector").hidden && rows.length) go({ chosen: rows.at(at % rows.length)[0].index });
}

function focusTab(view) {
  go({ view });
  $(`tab-${view}`).focus();
}

function shortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("#filter, select") || $("enlarged").open) return;
  const sideways = event.target.role === "tab" && { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (sideways) focusTab(TABS.at((TABS.indexOf(state.view) + sideways) % TABS.length));
  else if (/^[0-8]$/.test(event.key)) focusTab(TABS[event.key]);
  else if (event.key === "n" || event.key === "p") step(event.key === "n" ? 1 : -1);
  else if (event.key === "s") go({ stage: otherStage() });
  else if (event.key === "/") {
    go({ view: "collectives" });
    $("filter").focus();
    $("filter").select();
  } else return;
  event.preventDefault();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", render);
$("theme").addEventListener("click", () => {
  go({ theme: $("theme").ariaPressed === "true" ? "light" : "dark" });
  writeUrl("replaceState");
});
$("enlarged").addEventListener("click", () => $("enlarged").close());
$("warning").hidden = !data.warning;
$("warning").append(`${data.warning} `, button("link", "See what fills it", () => go({ view: "memory", stage: "finished" })));
for (const view of TABS) $(`tab-${view}`).addEventListener("click", () => go({ view }));
for (const name of Object.keys(data.stages)) $(`stage-${name}`).addEventListener("click", () => go({ stage: name }));
$("previous").addEventListener("click", () => step(-1));
$("next").addEventListener("click", () => step(1));
document.addEventListener("keydown", shortcut);
addEventListener("popstate", () => readUrl({ theme: state.theme }));
addEventListener("beforeunload", () => writeUrl("replaceState"));
readUrl();
