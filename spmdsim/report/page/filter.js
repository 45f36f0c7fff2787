// The filter is one line of text, which the controls also write:   all-gather over model in layer*/mlp at model.py:41
// Each word is read as a kind, an axis, a phase, a line or a scope if it names one, and `scope:model` says which.
// A kind may be a plural, or be written with spaces. Terms of one field are alternatives. Any other word must be in the collective's kind, type, place or reason.

const PHASES = ["forward", "recomputed", "backward"];
const PREPOSITIONS = new Map([["over", "axis"], ["in", "scope"], ["at", "line"]]);
const lineNames = new Map(data.files.flatMap((file) => file.lines.map(([number, , id]) => [id, `${file.path.replaceAll("\\", "/")}:${number}`])));

const escaped = (text) => text.replace(/[^\w*]/g, (letter) => (letter.charCodeAt(0) < 128 ? `\\${letter}` : letter));
const KIND_NAMES = new Map([...KINDS.map((kind) => [kind.replaceAll("_", ""), kind]), ["permute", "collective_permute"], ["ppermute", "collective_permute"], ["psum", "all_reduce"]]);
const kindNamed = (word) => KIND_NAMES.get(word.toLowerCase().replace(/[-_ ]|s$/g, "")) ?? word;
const FILLERS = ["and", "or", "the", "pass", "collective", "collectives"];
const SPACED_KIND = /\b(ragged[ -])?(all[ -](gather|reduce|to[ -]all)|reduce scatter|collective (permute|broadcast))(?=s?\b)/gi;

/** For each field, what makes a test of collectives from a value. */
const FIELDS = {
  kind: (value) => (c) => c.kind === kindNamed(value),
  axis: (value) => (c) => c.axes.includes(value),
  axes: (value) => (c) => c.over === value,
  phase: (value) => (c) => c.place.phase === value.toLowerCase(),
  scope(value) {
    const pattern = new RegExp(`/${escaped(value.replace(/^\/|\/$/g, "")).replace(/\*+/g, "[^/]*")}/`);
    return (c) => pattern.test(`/${c.place.scope}/`);
  },
  line(value) {
    const isNamed = (name) => (/^\d+$/.test(value) ? name.endsWith(`:${value}`) : [name, name.replace(/:\d+$/, "")].some((each) => `/${each}`.endsWith(`/${value}`)));
    const ids = new Set([...lineNames].filter(([, name]) => isNamed(name)).map(([id]) => id));
    return (c) => c.place.lines.some((id) => ids.has(id));
  },
  finding: (value) => (c) => c.finding !== null && ["any", data.findings[c.finding].name].includes(value),
  text: (value) => (c) => `${c.kind} ${c.type} ${placeText(c.place)} ${c.why}`.toLowerCase().includes(value.toLowerCase()),
};

function fieldOf(word) {
  if (KINDS.includes(kindNamed(word))) return "kind";
  if (data.axes.includes(word)) return "axis";
  if (/^\(.+,.+\)$/.test(word)) return "axes";
  if (PHASES.includes(word.toLowerCase())) return "phase";
  if (/:\d+$|\.py$/.test(word)) return "line";
  return /[*/]/.test(word) || stage().collectives.some(FIELDS.scope(word)) ? "scope" : "text";
}

/** A preposition or a field with nothing after it is still being typed, and is left out. */
function termsOf(filter) {
  const terms = [];
  let expected;
  for (const [, named, quoted, bare] of filter.replace(SPACED_KIND, (kind) => kind.replaceAll(" ", "_")).replace(/,(\s|$)/g, " ").matchAll(/(?:(kind|axis|axes|phase|scope|line|finding|text):)?(?:"([^"]*)"?|(\S*))/g)) {
    const value = quoted ?? bare;
    if (!value) expected = named ?? expected;
    else if (!named && !expected && PREPOSITIONS.has(bare)) expected = PREPOSITIONS.get(bare);
    else if (!named && FILLERS.includes(bare) && fieldOf(bare) === "text") continue;
    else {
      const field = named ?? (expected === "scope" && ["phase", "line"].includes(fieldOf(value)) ? fieldOf(value) : expected) ?? fieldOf(value);
      terms.push({ field: field === "axis" && fieldOf(value) === "axes" ? "axes" : field, value: field === "kind" ? kindNamed(value) : value });
      expected = undefined;
    }
  }
  return terms;
}

function filterOf(terms) {
  const spelled = ({ field, value }) => `${field}:${/\s/.test(value) ? `"${value}"` : value}`;
  return terms.map((term) => (term.field !== "axis" && term.field === fieldOf(term.value) && !/\s/.test(term.value) ? term.value : spelled(term))).join(" ");
}

function matching(terms) {
  const alternatives = [...grouped(terms, (term) => (term.field === "text" ? term : term.field)).values()];
  const tests = alternatives.map((same) => same.map(({ field, value }) => FIELDS[field](value)));
  return stage().collectives.filter((c) => tests.every((any) => any.some((test) => test(c))));
}

/** The terms as they were understood, in words. */
function readingOf(terms) {
  const words = { axis: "over the axis", axes: "over exactly", phase: "in the phase", scope: "in the scope", line: "at", text: "with the text", finding: "with the finding", kind: "of the kind" };
  const parts = [...grouped(terms, (term) => (term.field === "text" ? term : term.field)).values()].map((same) => `${words[same[0].field]} ${same.map(({ value }) => `“${value}”`).join(" or ")}`);
  return parts.length ? `Read as: ${parts.join(", ")}.` : "";
}

/** Why nothing is left: a name that this plan does not have, or else the terms as they were understood. */
function whyNone(terms) {
  const known = { kind: KINDS, axis: data.axes, phase: PHASES };
  const unknown = terms.find(({ field, value }) => known[field] && !known[field].includes(value));
  if (unknown) return `No collective matches: there is no ${unknown.field} “${unknown.value}”. Choose from ${known[unknown.field].join(", ")}.`;
  return `No collective matches ${terms.map(({ field, value }) => `${field} “${value}”`).join(" and ")}.`;
}

/** Buttons for the kinds, axes and phases, and menus for scopes and lines. Each shows what choosing it would leave. */
function filterControls(node, menus) {
  const all = stage().collectives;
  const weight = (listed) => sum(listed, (c) => (data.chip ? c.time : c.sent));
  const amount = (listed) => (data.chip ? seconds : bytes)(weight(listed));
  const ranked = (valuesOf, listed = all) => {
    const pairs = listed.flatMap((c) => [...new Set(valuesOf(c))].filter(Boolean).map((value) => ({ ...c, value })));
    return [...grouped(pairs, (c) => c.value)].sort(([, a], [, b]) => weight(b) - weight(a));
  };
  const others = (field) => termsOf(state.filter).filter((term) => term.field !== field);
  const current = (field) => termsOf(state.filter).filter((term) => term.field === field).map((term) => term.value);
  const choose = (field, values) => go({ filter: filterOf([...others(field), ...values.map((value) => ({ field, value }))]) });

  function buttons(field, title, valuesOf) {
    const made = ranked(valuesOf).map(([value]) => {
      const toggle = () => choose(field, current(field).includes(value) ? current(field).filter((other) => other !== value) : [...current(field), value]);
      const chip = button(field === "kind" ? `chip ${hueOf({ kind: value })}` : "chip", field === "finding" ? "with a finding" : value, toggle);
      chip.append(" ", el("span", "muted"));
      return [value, chip];
    });
    if (made.length) node.append(Object.assign(el("span", "field", el("span", "muted", title), ...made.map(([, chip]) => chip)), { role: "group", ariaLabel: field }));
    return () => {
      for (const [value, chip] of made) {
        chip.ariaPressed = current(field).includes(value);
        chip.lastChild.textContent = amount(matching([...others(field), { field, value }]));
      }
    };
  }

  /** It offers what the other terms leave, and whatever is chosen. */
  function menu(field, valuesOf) {
    const select = Object.assign(el("select"), { ariaLabel: field });
    select.addEventListener("change", () => choose(field, [select.value].filter(Boolean)));
    if (ranked(valuesOf).length) menus.append(select);
    return () => {
      const offered = new Map([...ranked(valuesOf, matching(others(field))).map(([value, listed]) => [value, `${value} (${amount(listed)})`])]);
      const [value = ""] = current(field);
      if (value && !offered.has(value)) offered.set(value, value);
      select.replaceChildren(new Option(`any ${field}`, ""), ...[...offered].map(([each, label]) => new Option(label, each)));
      select.value = value;
    };
  }

  const outerScopes = ({ place }) => place.folded.split("/").map((_, i, names) => names.slice(0, i + 1).join("/"));
  const shortName = (id) => lineNames.get(id).split("/").slice(-2).join("/");
  const updates = [
    buttons("kind", "Kind", (c) => [c.kind]),
    buttons("axis", "Over", (c) => c.axes),
    buttons("phase", "Phase", (c) => [c.place.phase]),
    buttons("finding", "", (c) => [c.finding !== null && "any"]),
    menu("scope", outerScopes),
    menu("line", (c) => c.place.lines.slice(0, 1).map(shortName)),
  ];
  return () => updates.forEach((update) => update());
}
