// The view that the report opens with: the answer, the dearest lines, what has changed, and the findings.

/** A table whose `heads` are [name, class, what it means]. */
function plainTable(heads, rows) {
  const head = heads.map(([name, style, title = ""]) => Object.assign(el("th", style, name), { title }));
  const body = rows.map((cells) => el("tr", "", ...cells.map((cell, i) => el("td", heads[i][1], ...[cell].flat()))));
  return el("table", "ledger", el("thead", "", el("tr", "", ...head)), el("tbody", "", ...body));
}

const percent = (share) => `${(100 * share).toFixed(Math.abs(share) < 0.1 ? 1 : 0)}%`;
const change = (share) => (share === null || Math.abs(share) < 0.0005 ? "" : el("span", share > 0 ? "bad" : "good", `${share > 0 ? "+" : "−"}${percent(Math.abs(share))}`));

function dearestLines(lines) {
  const FIRST = 10;
  const whole = data.schedule.seconds || 1e-9;
  const rows = lines.map(([place, where, what, computing, waiting, moved]) => {
    const bars = Object.entries({ share: computing, "share exposed": waiting }).map(([style, time]) => {
      const bar = el("span", style);
      bar.style.width = `${(120 * time) / whole}px`;
      return bar;
    });
    const flagged = moved.map((index) => data.stages.finished.collectives[index]).find((c) => c.finding !== null);
    const times = [computing, waiting].map((time) => (time ? seconds(time) : ""));
    return [seconds(computing + waiting), [...bars, percent((computing + waiting) / whole)], ...times, placeLink(places[place], where), [what, flagged && flag(flagged)]];
  });
  const heads = [["Time", "figure"], ["Share", "bars"], ["Computing", "figure"], ["Waiting", "figure"], ["Where", "where"], ["What", "where"]];
  const table = plainTable(heads, rows.slice(0, FIRST));
  const all = button("link", `Show all ${count(rows.length)} lines`, () => (table.replaceWith(plainTable(heads, rows)), all.remove()));
  return [table, el("p", "muted", "Waiting is the part of a line's collectives that no computation hides. ", rows.length > FIRST && all)];
}

function overviewView(section) {
  const { overview, comparison, measured } = data;
  const part = (title, ...children) => section.append(el("div", "part", el("h2", "", title), ...children));
  if (overview) {
    const links = { step: "schedule", memory: "memory", bound: "schedule" };
    const facts = overview.facts.flatMap(([label, text, tone]) => {
      const more = links[label] ? button("link", `See the ${links[label]}`, () => go({ view: links[label], stage: "finished" })) : overview.best !== null && findingLink(overview.best, "See the finding");
      return [el("dt", "", label), el("dd", "", el("span", tone, text), " ", label !== "bound" && more)];
    });
    section.append(el("dl", "facts", ...facts));
  } else section.append(el("p", "empty", NO_TIMES));
  if (comparison) {
    const rows = comparison.totals.map(([name, before, after, share]) => [name, before, after, change(share)]);
    part("What has changed", plainTable([["", ""], ["Before", "figure"], ["Now", "figure"], ["Change", "figure"]], rows), el("pre", "mono", comparison.details));
  }
  if (measured) {
    const rows = measured.lines.map(([place, where, real, estimated]) => [seconds(real), seconds(estimated), change(real ? estimated / real - 1 : null), place === null ? where : placeLink(places[place], where)]);
    part("Measured beside estimated", el("p", "", measured.about), plainTable([["Measured", "figure"], ["Estimated", "figure"], ["Error", "figure"], ["Where", "where"]], rows));
  }
  if (overview?.lines.length) part("The dearest lines", ...dearestLines(overview.lines));
  if (data.findings.length) part("Findings", ...data.findings.slice(0, 3).map(findingCard), data.findings.length > 3 && findingLink(3, `${count(data.findings.length - 3)} more`));
  if (overview?.needs.length) part("What else is large", el("ul", "", ...overview.needs.map((need) => el("li", "", need))));
  return () => section;
}
