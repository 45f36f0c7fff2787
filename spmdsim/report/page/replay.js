// The replay of propagation. A step is [value, its new type, the values that it came from, the story]. Step 0 is before any.

function propagationView(section) {
  const { values, steps, stories, annotations } = data.propagation;
  const view = new SourceView($("spread"));
  const margin = fitMargin(section, [...values.type, ...steps.map(([, type]) => type)]);
  const name = (i) => values.text[i].trim().split(" = ")[0];
  const goTo = (step) => go({ step: Math.min(Math.max(step, 0), steps.length) });
  /** The number of the last step before `end` that changed the value, or 0. */
  const lastChange = (value, end) => 1 + steps.findLastIndex(([changed], i) => i < end && changed === value);
  let [now, from, timer] = [new Map(), [], 0];

  function fill(row, i) {
    if (from.includes(i)) row.classList.add("from");
    row.append(el("span", "slot", typeMark(now.get(i) ?? values.type[i], !now.has(i))), values.text[i]);
  }

  function pick(i) {
    if (lastChange(i, steps.length)) goTo(lastChange(i, steps.length));
    list.choose(i);
  }

  const list = new LongList($("values"), values.text.length, longest(values.text) + margin, fill, pick);

  function story(at) {
    if (!at) return [steps.length ? "Nothing is sharded yet. Step forward to see the annotations arrive and spread." : "Nothing in this program is sharded."];
    const [value, type, sources, ending] = steps[at - 1];
    const link = (source) => Object.assign(button("link mono", name(source), () => go({ step: lastChange(source, at - 1) }, { isLink: true })), { title: "Go to the step in which it got its sharding" });
    const giver = sources.flatMap((source, i) => [i ? " and " : " from ", link(source)]);
    return [el("b", "mono", name(value)), " becomes ", typeMark(type), ...giver, stories[ending]];
  }

  function show() {
    const at = Math.min(Math.max(state.step, 0), steps.length);
    now = new Map(steps.slice(0, at).map(([value, type]) => [value, type]));
    // A line shows the last of its forward values that has a sharding, unless another is getting one just now.
    const forward = [...now].filter(([value]) => values.forward[value]).sort(([a], [b]) => a - b);
    const onLine = new Map(forward.map(([value, type]) => [values.line[value], type]));
    const [value, type, sources] = steps[at - 1] ?? [-1, -1, []];
    if (at && at < steps.length) onLine.set(values.line[value], type);
    for (const id of view.rows.keys()) view.margin(id).replaceChildren(...(onLine.has(id) ? [typeMark(onLine.get(id))] : []));
    from = sources;
    view.choose(values.line[value]);
    list.choose(value);
    $("story").replaceChildren(...story(at));
    $("position").textContent = $("slider").ariaValueText = `step ${count(at)} of ${count(steps.length)}`;
    $("slider").value = at;
    if (at === steps.length) pause();
    return $("story").querySelector(".link") ?? $("slider");
  }

  function pause() {
    clearInterval(timer);
    [timer, section.querySelector("#play").textContent] = [0, "Play"];
  }

  function play() {
    if (timer) return pause();
    if (state.step >= steps.length) goTo(0);
    const advance = () => (section.checkVisibility() ? goTo(state.step + Math.ceil(steps.length / 300)) : pause());
    timer = setInterval(advance, steps.length > 60 ? 120 : 900);
    $("play").textContent = "Pause";
  }

  $("spread-pane").hidden = !data.files.length;
  $("slider").max = steps.length;
  $("slider").addEventListener("input", () => goTo($("slider").valueAsNumber));
  $("back").addEventListener("click", () => goTo($("slider").valueAsNumber - 1));
  $("forward").addEventListener("click", () => goTo($("slider").valueAsNumber + 1));
  $("skip").addEventListener("click", () => goTo(annotations + 1));
  for (const [id, line] of view.rows) {
    // A line goes to its next step, from the start again after its last.
    const next = (after) => 1 + steps.findIndex(([value], i) => i >= after && values.line[value] === id);
    line.addEventListener("click", () => getSelection().isCollapsed && goTo(next(state.step) || next(0) || state.step));
  }
  $("play").addEventListener("click", play);
  return show;
}
