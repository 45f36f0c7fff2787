"""The report in a real Chromium, found on PATH or named by SPMDSIM_BROWSER. Without one, these tests skip."""

import dataclasses
import functools
import os
import re
import shutil
from types import SimpleNamespace

import jax
import picture_cases as cases
import pytest
from analysis_kit import On

import spmdsim
from spmdsim import plots
from spmdsim.records.units import format_bytes, format_seconds, parse_bytes
from spmdsim.report.page.data import gather

api = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright, which is not installed")
expect = api.expect

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = os.environ.get("SPMDSIM_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)
QUIET = "gpu quic background-networking component-update sync"
pytestmark = pytest.mark.skipif(not BROWSER, reason="no browser: install chromium, or set SPMDSIM_BROWSER to its path")


@pytest.fixture(scope="module")
def browser():
    with api.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
        started = playwright.chromium.launch(executable_path=BROWSER, args=flags)
        expect.set_options(timeout=30_000)
        yield started
        started.close()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(case):
        path = tmp_path_factory.mktemp("report") / "plan.html"
        case().save(path)
        return path

    return save


@pytest.fixture(scope="module")
def tab(browser):
    """One for all the tests, with a list of what it complained of or asked for."""
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request))
    return page, trouble


@pytest.fixture
def visit(tab, saved):
    page, trouble = tab

    def go(case, fragment=""):
        page.goto("about:blank")
        page.goto(f"{saved(case).as_uri()}#{fragment}")
        return page

    trouble.clear()
    yield go
    assert trouble == []


def column(page, name, part="tbody"):
    """The texts under a heading of the table that is in view."""
    table = page.locator("table:visible")
    return table.locator(
        f"{part} td:nth-child({table.locator('th').all_inner_texts().index(name) + 1})"
    ).all_inner_texts()


def numbers(page):
    return [int(text) for text in column(page, "#")]


def header(page, name):
    return page.locator("#totals div", has_text=name).locator("dd").inner_text()


def amount(text):
    number, unit = text.split()[:2]
    seconds = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}.get(unit)
    return float(number) * seconds if seconds else parse_bytes(number.replace(",", "") + unit)


def is_in_plain_view(locator):
    """Whether its middle is on screen with nothing over it."""
    return locator.evaluate(
        """(node) => {
            const box = node.getBoundingClientRect();
            return node.contains(document.elementFromPoint(Math.max(box.x, 0) + 30, box.y + box.height / 2));
        }"""
    )


def test_collectives_stand_beside_their_lines_and_are_followed_from_view_to_view(visit):
    page = visit(cases.stencil, "stage=partitioned&view=source")
    mark = page.locator("#source .line", has_text="horizontal = ").get_by_role("button")
    expect(mark).to_contain_text("2 × collective_permute over y, 32 B")
    mark.click()
    expect(page.locator("#chosen")).to_contain_text("#2")
    mark.click()
    expect(page.locator("#chosen")).to_contain_text("#3")
    assert page.locator("#exchange img").evaluate("async (img) => (await img.decode(), img.naturalWidth)") > 100
    page.get_by_role("tab", name="Collectives").click()
    expect(page.locator("tr.chosen td").first).to_have_text("3")
    page.get_by_role("tab", name="Programs").click()
    expect(page.locator("#device [aria-selected=true]")).to_contain_text("collective_permute")
    expect(page.locator("#annotated [aria-selected=true]")).to_contain_text("concatenate")


def test_the_programs_are_linked_both_ways(visit):
    page = visit(cases.stencil, "stage=partitioned")
    page.keyboard.press("3")
    page.locator("#annotated .row", has_text="concatenate").first.click()
    twins = page.locator("#device .twin").all_inner_texts()
    assert [text.split("= ")[1].split("(")[0].split()[0] for text in twins].count("collective_permute") == 1
    page.locator("#device").press("End")
    for _ in range(2):
        page.keyboard.press("ArrowUp")
    expect(page.locator("#device [aria-selected=true]")).to_contain_text("f32[4,2]")
    chosen = page.locator("#annotated [aria-selected=true]")
    expect(chosen).to_contain_text("f32[8@x,8@y]")
    expect(chosen).not_to_contain_text("sdy.sharding")
    page.get_by_label("Full MLIR").check()
    expect(chosen).to_contain_text(re.compile(r'"stablehlo.add"\(%arg0, %\d+\) {sdy.sharding = .*<@mesh, \[{"x"}'))


def test_the_slider_replays_propagation_by_keyboard(visit):
    page = visit(cases.stencil)
    page.keyboard.press("4")
    reached, on_lines = page.locator("#values .mark:not(.open)"), page.locator("#spread .mark")
    expect(reached).to_have_count(0)
    page.keyboard.press("n")
    expect(page.locator("#story")).to_have_text("u becomes f32[8@x,8@y], because the program says so.")
    expect(reached).to_have_count(1)
    page.get_by_role("slider").press("End")
    expect(on_lines).to_have_text(["f32[8@x,8@y]"] * 3)
    page.keyboard.press("Home")
    expect(on_lines).to_have_count(0)
    page.get_by_role("button", name="Play").press("Enter")
    expect(page.locator("#position")).not_to_contain_text("step 0 ")


def test_the_replay_shows_a_cause_before_its_effect_and_links_back_to_it(visit):
    page = visit(cases.wrapped, "view=propagation")
    told = page.evaluate(
        """() => Array.from({ length: document.getElementById("slider").max }, () => {
            document.getElementById("forward").click();
            const text = (selector) => document.querySelector(selector)?.textContent;
            return [text("#story b"), text("#story .link"), text("#story"), text("#spread .chosen .text")];
        })"""
    )
    reached = set()
    for value, giver, story, _ in told:
        assert giver in reached or "says so" in story or "tidied" in story, story
        reached.add(value)
    at = next(i for i, (*_, story, _) in enumerate(told) if "holds for its input" in story)
    assert told[at - 1][0] == told[at][1]
    assert "hidden = pin(" in told[at - 1][3]
    page = visit(cases.wrapped, f"view=propagation&step={at + 1}")
    page.locator("#story .link").press("Enter")
    expect(page.locator("#story")).to_contain_text("because the sharding constraint says so")
    expect(page.locator("#propagation :focus")).to_have_count(1)
    page.go_back()
    expect(page.locator("#story")).to_have_text(told[at][2])


def test_the_filter_takes_kinds_axes_phases_scopes_and_lines_as_such(visit):
    page, listed = visit(cases.model, "stage=partitioned&fold=no&sort=%23"), cases.model().collectives
    line = listed[0].source.line
    page.keyboard.press("/")
    for typed, wanted in {
        "all-gather over data": listed.filter(kind="all_gather", axis="data"),
        "all_reduce model": listed.filter(kind="all_reduce", axis="model"),
        "backward axis:data layer1": listed.filter(phase="backward", axis="data", scope="layer1"),
        f"in layer* at picture_cases.py:{line}": listed.filter(lambda c: c.source.line == line, scope="layer*"),
        "all_gather all_reduce phase:forward": listed.filter(phase="forward"),
    }.items():
        page.locator("#filter").fill(typed)
        assert numbers(page) == [i for i, c in enumerate(listed) if any(c is each for each in wanted)], typed
        assert 0 < len(wanted) < len(listed)
    assert any("model" in str(c.why) for c in listed.filter(kind="all_gather"))
    page.locator("#filter").fill("all_gather over model")
    expect(page.locator("#none")).to_have_text("No collective matches kind “all_gather” and axis “model”.")
    page.locator("#filter").fill("over tensor")
    expect(page.locator("#none")).to_contain_text("there is no axis “tensor”. Choose from data, model.")


def test_the_controls_write_the_filter(visit):
    page = visit(cases.wrapped, "view=collectives")
    model = page.get_by_role("group", name="axis").get_by_role("button", name="model")
    model.click()
    assert set(column(page, "Over")) == {"model"}
    assert column(page, "Time", "tfoot") == [model.locator("span").inner_text()]
    page.get_by_label("scope").select_option("mlp")
    page.get_by_role("button", name="backward").click()
    expect(page.locator("#filter")).to_have_value("axis:model mlp backward")
    page.locator("#filter").fill("over data")
    expect(model).to_have_attribute("aria-pressed", "false")
    assert set(column(page, "Over")) == {"data"}


def test_each_stages_table_adds_up_to_its_header(visit):
    page, plan = visit(cases.wrapped, "view=collectives"), cases.wrapped()
    totals = {"Sent": "Sent by each device", "Time": "Communication", "Exposed": "Exposed"}
    assert header(page, "Communication") == format_seconds(plan.cost("h100").communication_seconds)
    for name, listed in {"Finished program": plan.optimized().collectives, "Right after": plan.collectives}.items():
        expect(page.get_by_role("button", name=name)).to_have_attribute("aria-pressed", "true")
        assert sorted(column(page, "Collective")) == sorted(c.kind for c in listed)
        assert header(page, "Sent") == format_bytes(listed.total_bytes)
        for heading, total in totals.items():
            assert column(page, heading, "tfoot") == [header(page, total)]
            assert sum(map(amount, column(page, heading))) == pytest.approx(amount(header(page, total)), rel=0.01)
        totals.pop("Exposed", None)
        page.keyboard.press("s")


def test_the_table_sorts_and_folds_and_its_order_is_that_of_next_and_previous(visit):
    page, listed = visit(cases.model, "stage=partitioned&view=collectives"), cases.model().collectives
    assert len(numbers(page)) < 20
    assert sum(map(int, column(page, "Runs"))) == len(listed)
    page.get_by_label("Fold repeated layers").uncheck()
    page.get_by_role("button", name="Sent").press("Enter")
    assert [listed[i].bytes for i in numbers(page)] == sorted((c.bytes for c in listed), reverse=True)
    page.keyboard.press("/")
    page.keyboard.type("layer3")
    page.keyboard.press("Escape")
    expect(page.locator("tr.chosen")).to_be_focused()
    expect(page.locator("#filter")).to_have_value("layer3")
    order = numbers(page)
    page.keyboard.press("Home")
    for keys, at in (("n", 1), ("p", 0), ("p", -1), ("1n", 0), ("n", 1)):
        page.keyboard.type(keys)
        expect(page.locator("#chosen")).to_contain_text(f"#{order[at]},")


def test_the_selection_is_in_view_whatever_the_filter_and_however_far_down(visit):
    last = len(cases.many().collectives) - 1
    page = visit(cases.many, f"view=collectives&stage=partitioned&fold=no&sort=%23&chosen={last}")
    assert last > 300
    assert is_in_plain_view(page.locator("tr.chosen"))
    for _ in range(20):
        page.keyboard.press("p")
    assert is_in_plain_view(page.locator("tr.chosen"))
    page = visit(cases.wrapped, "filter=over+data&view=source")
    page.get_by_role("button", name="over model").first.click()
    page.keyboard.press("2")
    expect(page.locator("tr.chosen")).to_contain_text("model")
    expect(page.locator("#filter")).to_have_value("")


def test_what_does_not_fit_is_flagged_and_the_memory_table_links_to_the_source(visit):
    page, cost = visit(cases.wrapped, "stage=partitioned"), cases.wrapped().cost("h100")
    expect(page.get_by_role("alert")).to_contain_text("Does not fit")
    page.get_by_role("button", name="See what fills it").click()
    expect(page.locator("#memory svg")).to_contain_text(f"h100 gives {format_bytes(cost.memory_limit)}")
    assert sum(map(amount, column(page, "Size"))) == pytest.approx(cost.peak_memory, rel=0.01)
    assert header(page, "Peak memory").startswith(column(page, "Size", "tfoot")[0])
    links = page.locator("#memory tbody .link")
    assert links.first.inner_text() == cost.memory.largest[0].line
    for i in range(3):
        number = links.nth(i).inner_text().rpartition(":")[2]
        links.nth(i).press("Enter")
        expect(page.locator("#source .line:focus .number")).to_have_text(number)
        assert is_in_plain_view(page.locator("#source .line.chosen"))
        page.go_back()
    page.get_by_role("button", name="role").click()
    assert column(page, "Role") == list(cost.memory.by("role"))
    expect(visit(cases.stencil).get_by_role("alert")).to_be_hidden()


def test_the_schedule_marks_what_is_exposed_and_adds_up_to_the_step(visit):
    page, cost = visit(cases.wrapped, "view=schedule&by=role"), cases.wrapped().cost("h100")
    times = dict(zip(column(page, "Role"), column(page, "Time")))
    assert times == {"compute": format_seconds(cost.compute_seconds), "exposed": header(page, "Exposed")}
    assert column(page, "Time", "tfoot") == [header(page, "Step on h100")]
    marks = page.locator("#schedule path.exposed")
    assert marks.get_attribute("d").count("M") == sum(event.runs for event in cost.schedule.events if event.waited)
    whole = marks.get_attribute("d").count("M")
    page.get_by_role("button", name="1 of 6 iterations, forward").click()
    assert 0 < marks.get_attribute("d").count("M") < whole / 3


def test_a_finding_says_what_its_fix_saved(visit):
    def wasteful():
        on = On(a=8)
        gradient = jax.grad(lambda w, x: on.pin(x @ w, "a").var())
        return spmdsim.predict(gradient, on.arg((4096, 4096), "a"), on.arg((16384, 4096), "a"), platform="gpu")

    expect(visit(wasteful, "view=findings").locator("#findings .card")).to_contain_text("Tried for h100")


def test_the_view_is_in_the_url(visit):
    page = visit(cases.wrapped, "view=nowhere&stage=x&chosen=999&step=NaN&sort=What")
    page.keyboard.type("s/over data")
    page.keyboard.press("Escape")
    page.keyboard.press("n")
    shown = page.locator("#chosen").inner_text(), numbers(page)
    page.get_by_role("tab", name="Programs").click()
    page.reload()
    expect(page.get_by_role("tab", name="Programs")).to_have_attribute("aria-selected", "true")
    page.go_back()
    expect(page.locator("#filter")).to_have_value("over data")
    assert (page.locator("#chosen").inner_text(), numbers(page)) == shown


def test_a_long_program_has_only_the_rows_in_view(visit):
    page = visit(cases.model)
    page.get_by_role("tab", name="Overview").press("ArrowRight")
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    page.locator("#device").press("End")
    expect(page.locator("#device .row").nth(-2)).to_contain_text("return")
    lines = int(page.locator("#device [aria-selected=true] .number").inner_text())
    assert page.locator("#device .row").count() < 60 < lines / 3


def test_names_and_source_stay_text(visit):
    page = visit(cases.hostile)
    expect(page.locator("#overview")).to_contain_text(cases.HOSTILE)
    page.keyboard.press("1")
    expect(page.locator("#source")).to_contain_text("# </script><b><!--<script>")
    page.keyboard.press("2")
    expect(page.locator("td.where").first).to_contain_text(cases.HOSTILE)
    page.keyboard.press("3")
    page.keyboard.press("4")
    expect(page.locator("#values")).to_contain_text("<img src=x onerror=alert(1)>")
    page.keyboard.press("5")
    expect(page.locator("#findings h3").first).to_contain_text(cases.HOSTILE)
    page.locator("#findings").get_by_role("button", name="collective").first.click()
    expect(page.locator("tr.chosen")).to_be_focused()
    expect(page.locator("tr.chosen .flag")).to_be_visible()
    page.get_by_label("scope").select_option(index=1)
    assert numbers(page)
    page.get_by_role("tab", name="Memory").click()
    expect(page.locator("#memory")).to_contain_text("<img src=x onerror=alert(1)>")
    page.keyboard.press("7")
    expect(page.locator("#schedule")).to_contain_text(cases.HOSTILE)
    page.keyboard.press("8")
    assert page.locator("#pictures img").evaluate("async (img) => (await img.decode(), img.naturalWidth)") > 100
    assert page.locator("script").count() == 2
    assert page.locator("img:not([src^='data:'])").count() == 0
    assert set(page.locator("b").all_text_contents()) == {"Fix: "}


def test_light_and_dark_follow_the_system_and_the_button(visit):
    page = visit(cases.stencil)
    body = page.locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", "rgb(20, 24, 31)")
    page.get_by_role("button", name="Dark").press("Enter")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="light")


def test_a_program_with_nothing_to_show_opens_every_view_inside_a_notebook(visit, tmp_path):
    page, notebook = visit(cases.stencil), tmp_path / "notebook.html"
    notebook.write_text(plots.report(cases.unsharded())._repr_html_(), encoding="utf-8")
    page.goto(notebook.as_uri())
    frame = page.frame_locator("iframe")
    for name in ("Overview", "Source", "Collectives", "Programs", "Propagation", "Findings", "Memory", "Schedule"):
        frame.get_by_role("tab", name=name).click()
        expect(frame.get_by_role("tabpanel", name=name)).not_to_be_empty()
    frame.get_by_role("tab", name="Pictures").click()
    expect(frame.get_by_role("img")).to_have_count(2)
    expect(frame.locator("#inspector")).to_be_hidden()


def test_it_opens_with_the_answer_and_the_dearest_lines_add_up_to_the_step(visit):
    page, cost = visit(cases.wasteful), cases.wasteful().cost("h100")
    facts = dict(zip(*(page.locator(f".facts {tag}").all_text_contents() for tag in ("dt", "dd"))))
    assert facts["step"].startswith(format_seconds(cost.step_seconds))
    assert format_bytes(cost.peak_memory) in facts["memory"]
    assert "waiting for collectives" in facts["bound"]
    assert "% of the step" in facts["change"]
    assert sum(map(amount, column(page, "Time"))) == pytest.approx(cost.step_seconds, rel=0.01)
    computing = sum(map(amount, filter(None, column(page, "Computing"))))
    assert computing == pytest.approx(cost.compute_seconds, rel=0.01)
    page.get_by_role("button", name="See the finding").click()
    expect(page.locator("#findings .card.chosen")).to_contain_text("gather-then-slice")
    page.keyboard.press("1")
    expect(page.locator("#source .line", has_text="hidden = jnp.tanh")).to_contain_text("computes")


def test_a_comparison_shows_what_changed(visit, tmp_path):
    page, (before, after) = visit(cases.stencil), (cases.wasteful(), cases.wasteful(pinned=False))
    after.save(tmp_path / "fixed.html", before=before)
    page.goto((tmp_path / "fixed.html").as_uri())
    part = page.locator(".part", has_text="What has changed")
    old, new = (plan.cost("h100").step_seconds for plan in (before, after))
    cells = part.locator("tbody tr").first.locator("td").all_inner_texts()
    assert cells == ["Step", format_seconds(old), format_seconds(new), f"−{1 - new / old:.0%}"]
    expect(part.locator("pre")).to_contain_text("all_gather")


def test_a_collective_is_followed_to_what_it_became_and_back(visit):
    page = visit(cases.rewritten, "stage=partitioned&view=collectives&chosen=2")
    assert column(page, "Later") == ["", "merged", "reduce_scatter", "removed"]
    page.keyboard.press("s")
    expect(page.locator("#chosen")).to_contain_text("reduce_scatter over x")
    expect(page.locator("#fate")).to_contain_text("The partitioner wrote it as all_reduce over x f32[64,64] #2")
    for keys, chosen, fate in (("s", "#2,", "make it reduce_scatter"), ("pss", "#1,", "merges it into all_reduce")):
        page.keyboard.type(keys)
        expect(page.locator("#chosen")).to_contain_text(chosen)
        expect(page.locator("#fate")).to_contain_text(fate)
    page.keyboard.type("nn")
    expect(page.locator("#fate")).to_contain_text("A later pass removes it")
    page.keyboard.press("s")
    expect(page.locator("#chosen")).to_have_text("A later pass has removed the all_reduce over x f32[8].")
    page.keyboard.press("s")
    expect(page.locator("#chosen")).to_contain_text("#3,")


@pytest.mark.parametrize(
    "fragment",
    ["view=overview", "view=schedule", "view=source", "view=collectives", "view=collectives&stage=partitioned"],
)
def test_every_warning_sign_leads_to_its_finding(visit, fragment):
    page = visit(cases.wasteful, fragment)
    signs = page.locator("main").get_by_text("⚠")
    assert signs.count() == page.locator("main").get_by_role("button", name="⚠").count() == 1
    signs.click()
    expect(page.locator("#findings .card.chosen")).to_contain_text("gather-then-slice")


def test_a_link_to_a_line_selects_that_lines_collective_or_none(visit):
    page = visit(cases.rewritten)
    for text, chosen in {
        "scattered = ": "reduce_scatter",
        "total = ": "all_reduce",
        "return ": "no collective",
    }.items():
        page.keyboard.press("1")
        number = page.locator("#source .line", has_text=text).locator(".number").inner_text()
        page.keyboard.press("0")
        page.locator("#overview").get_by_role("button", name=f"picture_cases.py:{number}").click()
        expect(page.locator("#source .line.chosen")).to_contain_text(text)
        expect(page.locator("#chosen")).to_contain_text(chosen)
        page.keyboard.press("3")
        expect(page.locator("#device [aria-selected=true]")).to_contain_text(chosen.replace("no collective", "tanh"))


def test_the_filter_takes_plurals_says_how_it_read_them_and_narrows_its_menus(visit):
    page, listed = visit(cases.model, "stage=partitioned&fold=no&view=collectives"), cases.model().collectives
    lines = page.get_by_label("line", exact=True).locator("option")
    offered = lines.count()
    for typed in ("all-gathers over data", "all gathers over data"):
        page.locator("#filter").fill(typed)
        assert len(numbers(page)) == len(listed.filter(kind="all_gather", axis="data"))
        expect(page.locator("#reading")).to_have_text("Read as: of the kind “all_gather”, over the axis “data”.")
    page.locator("#filter").fill("all-reduces over model, forward")
    wanted = {c.source.line for c in listed.filter(kind="all_reduce", axis="model", phase="forward")}
    assert lines.count() == 1 + len(wanted) < offered


def test_the_filter_takes_the_keyboard_only_when_asked(visit):
    for case in (cases.wrapped, cases.unsharded):
        page = visit(case, "filter=nothing+matches")
        for key in "2s2s3":
            page.keyboard.press(key)
            expect(page.locator("#filter")).not_to_be_focused()
        expect(page.get_by_role("tab", name="Programs")).to_have_attribute("aria-selected", "true")


def test_an_explanation_is_of_its_own_layer_and_a_step_names_both_causes(visit):
    listed = cases.model().collectives
    at = next(i for i, c in enumerate(listed) if c.kind == "all_gather" and c.source.scope == "layer7")
    page = visit(cases.model, f"stage=partitioned&view=collectives&fold=no&chosen={at}")
    expect(page.locator("#details")).to_contain_text("weights[7]['up']")
    expect(page.locator("#details")).not_to_contain_text("weights[0]")
    steps = gather(cases.model()._prediction, None)["propagation"]["steps"]
    both = next(number for number, (_, _, givers, _) in enumerate(steps, 1) if len(givers) == 2)
    page = visit(cases.model, f"view=propagation&step={both}")
    assert page.locator("#story .link").all_inner_texts() == ["x", "weights[0]['up']"]
    expect(page.locator("#values .from")).not_to_have_count(0)


def test_rows_by_scope_or_role_are_named_so_and_open_to_their_lines(visit):
    page = visit(cases.wrapped, "view=schedule&by=scope")
    assert sorted(column(page, "What")) == ["mlp", "outside any scope"]
    whole = amount(page.locator("#schedule tr", has_text="mlp").locator("td").first.inner_text())
    page.locator("#schedule").get_by_role("button", name="mlp").click()
    inner = page.locator("#schedule tr.inner")
    assert sum(map(amount, inner.locator("td:first-child").all_inner_texts())) == pytest.approx(whole, rel=0.01)
    lines = {(c.kind, c.source.line) for c in cases.wrapped().optimized().collectives}
    shown = [re.search(r"(all_\w+|reduce_scatter) over.*\.py:(\d+)", text, re.S) for text in inner.all_inner_texts()]
    assert any(shown)
    assert {(each[1], int(each[2])) for each in shown if each} <= lines


def test_a_picture_is_enlarged_and_closed(visit):
    page = visit(cases.stencil, "view=source")
    small = page.locator("#exchange img").bounding_box()["width"]
    page.locator("#exchange button").click()
    assert page.get_by_role("dialog").locator("img").bounding_box()["width"] > 1.5 * small
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_reload_keeps_the_theme_and_a_row_that_is_no_collectives(visit):
    page = visit(cases.stencil, "view=programs")
    page.locator("#device .row", has_text=" add").first.click()
    row = page.locator("#device [aria-selected=true]").inner_text()
    page.get_by_role("button", name="Dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")
    assert page.locator("#device [aria-selected=true]").inner_text() == row


def test_both_stages_name_the_same_compiler(visit, tmp_path):
    page = visit(cases.stencil)
    for target, compiler in {None: "CPU", "h100": "GPU"}.items():
        cases.stencil().save(tmp_path / f"{compiler}.html", target=target)
        page.goto((tmp_path / f"{compiler}.html").as_uri())
        for _ in range(2):
            assert set(re.findall(r"XLA for (\w+)", page.locator("#about").inner_text())) == {compiler}
            page.keyboard.press("s")


def test_a_profile_stands_beside_the_estimate_with_the_largest_difference_first(visit, tmp_path):
    page, plan = visit(cases.stencil), cases.wasteful()
    events = plan.cost("h100").schedule.events
    last = max(events, key=lambda event: event.source.line or 0)
    slowed = [dataclasses.replace(e, seconds=e.seconds * (2 if e.line == last.line else 1)) for e in events]
    profile = SimpleNamespace(name="jit_f", platform="gpu", chip="an H100", step_seconds=0.5, kernels=slowed)
    plan.save(tmp_path / "measured.html", profile=profile)
    page.goto((tmp_path / "measured.html").as_uri())
    part = page.locator(".part", has_text="Measured beside estimated")
    expect(part).to_contain_text("jit_f took 500 ms a step on an H100")
    assert part.locator("tbody tr").first.locator("td").all_inner_texts()[2:] == ["−50%", last.line]
    part.get_by_role("button", name=last.line).click()
    expect(page.locator("#source .line.chosen")).to_contain_text("hidden @ w")


def test_the_overview_says_why_the_rest_is_large(visit):
    needs = cases.wrapped().findings.needs
    assert needs
    expect(visit(cases.wrapped, "view=overview").locator("#overview li")).to_have_text(list(needs))
