"""Everything that the report shows, as JSON.

The page shows one of two stages at a time: the finished program, which is what the target runs, or the plan right
after partitioning. Each line of a program carries the number of the annotated op that it belongs to, which links them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from spmdsim._util.positions import first_positions
from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.explain.sentences import Explainer
from spmdsim.analysis.names import argument_names, helpers
from spmdsim.compiler.driver import on_platform, optimized, unoptimized
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost import targets
from spmdsim.cost.estimate import Cost, compiled_for, cost, mesh_axes
from spmdsim.cost.estimate import priced as priced_as_it_is
from spmdsim.cost.memory import memory
from spmdsim.cost.topology import place
from spmdsim.errors import Error
from spmdsim.ir import Value
from spmdsim.ir.write import Listing, listing
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.finding import Finding
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.report import traffic
from spmdsim.report.flow import annotated_op, manual_axes
from spmdsim.report.page import opening, step
from spmdsim.report.page.kinship import kinship
from spmdsim.report.page.places import Places
from spmdsim.report.page.replay import replay
from spmdsim.report.page.types import Types
from spmdsim.report.pictures import dataflow, exchange, svg
from spmdsim.report.text import devices_of, simulated
from spmdsim.search.findings import findings
from spmdsim.sharding.notation import format_axes, format_type

_MOST_EXCHANGES, _BOXES, _LONGEST_LINE = 24, 40, 600


def gather(
    prediction: Prediction,
    target: targets.TargetLike | None,
    before: Prediction | None = None,
    profile: opening.Profile | None = None,
) -> dict[str, Any]:
    """Both stages are of one compiler: the target's if one is named, and else the plan's own."""
    chip = targets.load("h100" if target is None and prediction.options.platform == "gpu" else target)
    if target is not None or prediction.options.platform == chip.platform:
        prediction, before = compiled_for(prediction, chip), before and compiled_for(before, chip)
    finished, partitioned = optimized(prediction), unoptimized(prediction)
    priced, unpriced = _estimate(finished, chip, required=any(each is not None for each in (target, before, profile)))
    found, used = findings(finished, target=priced), priced.memory if priced else memory(finished)
    page, mesh = _Page(finished, priced), prediction.mesh
    late, early = (collectives(each.partitioned.module, mesh) for each in (finished, partitioned))
    kin, numbers = kinship(partitioned.partitioned.module, early, late), {c._op: i for i, c in enumerate(late)}
    flagged = {numbers[c._op]: i for i, finding in enumerate(found) for c in finding.collectives if c._op in numbers}
    stages = {"finished": page.stage(finished, late), "partitioned": page.stage(partitioned, early)}
    for i, (entry, earlier) in enumerate(zip(stages["finished"]["collectives"], kin.came_from(len(late)))):
        entry |= {"kin": earlier, "finding": flagged.get(i)}
    for i, (entry, later) in enumerate(zip(stages["partitioned"]["collectives"], kin.became)):
        finding = next((flagged[each] for each in later if each in flagged), None)
        entry |= {"kin": later, "finding": finding, "merged": i in kin.merged}
    stages["finished"]["totals"] += _step_totals(priced, used.peak)
    earlier_cost = (
        before and _estimate(optimized(on_platform(before, prediction.options.platform)), chip, required=True)[0]
    )
    return {
        "about": f"{devices_of(prediction)}.",
        "placement": priced and str(priced.placement),
        "axes": list(mesh.shape) if mesh else [],
        "arguments": argument_names(prediction),
        "chip": priced and {"name": chip.name, "memory": priced.memory_limit},
        "warning": priced and _warning(priced),
        "overview": priced and opening.answer(priced, found, numbers, page.places),
        "comparison": priced and earlier_cost and opening.comparison(earlier_cost, priced),
        "measured": priced and profile is not None and opening.measured(profile, priced, page.places),
        "findings": list(map(page.finding, found)),
        "caveats": [*map(str, prediction.caveats), *unpriced],
        "stages": stages,
        "propagation": page.propagation,
        "sentences": list(page.sentences),
        "memory": step.memory(used, finished, page.places),
        "schedule": priced and step.schedule(priced, numbers, page.places),
        "exchanges": page.exchanges,
        "places": page.places.table(),
        "files": page.places.files(),
        "types": page.types.table,
    }


def _estimate(finished: Prediction, chip: targets.Target, *, required: bool) -> tuple[Cost | None, list[str]]:
    """A target that was asked for must work. If the default cannot hold the mesh, the report does without times."""
    try:
        if finished.options.platform == chip.platform:
            found = cost(finished, chip)
        else:
            found = priced_as_it_is(finished, finished, place(mesh_axes(finished), chip))
    except Error as error:
        if required:
            raise
        return None, [f"There are no times. {error}"]
    return found, [f"In the estimate, {note}." for note in found.unpriced]


def _devices(prediction: Prediction) -> int:
    return prediction.partitioned.module.partitions * prediction.partitioned.module.replicas


def _step_totals(priced: Cost | None, peak: int) -> Iterator[tuple[str, str]]:
    if priced:
        yield "Exposed", format_seconds(priced.exposed_seconds)
        yield f"Step on {priced.target.label}", format_seconds(priced.step_seconds)
    yield "Peak memory", format_bytes(peak) + (f" of {format_bytes(priced.memory_limit)}" if priced else "")


def _warning(priced: Cost) -> str:
    needs = f"an estimated {format_bytes(priced.peak_memory)} at the peak"
    has = f"a job on {priced.target.name} gets {format_bytes(priced.memory_limit)}{priced._remedy()}"
    if priced.is_close_call:
        return f"{'It may not fit' if priced.fits else 'Does not fit, narrowly'}: each device needs {needs}, and {has}."
    return "" if priced.fits else f"Does not fit: each device needs {needs}, and {has}."


class _Page:
    """Gathers the stages, and the tables that they share."""

    def __init__(self, finished: Prediction, priced: Cost | None) -> None:
        self.priced, module = priced, finished.annotated.module
        self.places = Places((op.loc.source for op in module.walk()), helpers(finished))
        self.types = Types()
        self.exchanges: list[dict[str, Any]] = []
        self.sentences: dict[str, int] = {}
        """The lines of the explanations, most of which are the same in every layer."""
        self._pictures: dict[Hashable, int] = {}
        self._numbers, printed = {op: i for i, op in enumerate(module.walk())}, listing(module)
        self.propagation = {
            "annotated": self._program(printed, manual_axes(finished)),
            "lines": [self.places.line(op.loc.source) if op.operands else -1 for op in self._numbers],
            **replay(finished, printed.names, self.places, self.types),
        }

    def stage(self, prediction: Prediction, listed: Collectives) -> dict[str, Any]:
        device = listing(prediction.partitioned.module)
        rows = first_positions(device.ops)
        explainer, alike = Explainer(prediction, lambda *_, **__: ()), list(listed.by(self._in_any_layer).values())
        group = {id(c): i for i, copies in enumerate(alike) for c in copies}
        run, sent = traffic.in_blocks(listed, _devices(prediction))
        totals = [("Sent by each device", format_bytes(listed.total_bytes))]
        if self.priced:
            totals.append(("Communication", format_seconds(sum(self.priced.seconds_of(c) * c.runs for c in listed))))
        return {
            "about": simulated(prediction),
            "totals": totals,
            "collectives": [
                self._collective(c, prediction)
                | {"row": rows[c._op], "group": group[id(c)], "explanation": self._numbered(explainer.collective([c]))}
                for c in listed
            ],
            "groups": [{"why": str(copies[0].why), "picture": self._exchange(copies[0])} for copies in alike],
            "device": self._program(device, {}),
            "dataflow": svg.image(dataflow.diagram(prediction, listed, _BOXES), dataflow.ALT)._asdict(),
            "traffic": {"run": run, "bytes": sent.round().tolist()},
        }

    def _numbered(self, text: str) -> list[int]:
        return [self.sentences.setdefault(line, len(self.sentences)) for line in text.split("\n")]

    def _in_any_layer(self, c: Collective) -> Hashable:
        return self.places.of(c.source)._replace(scope=""), c.kind, c._members, c.dtype, c.shape, c.count, c.why

    def _collective(self, c: Collective, prediction: Prediction) -> dict[str, Any]:
        priced = self.priced
        return {
            "kind": c.kind,
            "axes": c.axes,
            "over": format_axes(c.axes) if c.axes else "",
            "type": format_type(c.dtype, c.shape),
            "count": c.count,
            "runs": c.runs,
            "bytes": c.bytes,
            "seconds": priced and priced.seconds_of(c),
            "exposed": priced.exposed_of(c) if priced and prediction.is_optimized else None,
            "place": self.places.number(c.source),
        }

    def _exchange(self, c: Collective) -> int | None:
        """The number of its picture. There is one for each pattern, and those that move most come first."""
        pattern = exchange.pattern(c)
        if pattern not in self._pictures and len(self.exchanges) < _MOST_EXCHANGES:
            self._pictures[pattern] = len(self.exchanges)
            self.exchanges.append(svg.image(exchange.diagram(c, titled=False), exchange.described(c))._asdict())
        return self._pictures.get(pattern)

    def finding(self, finding: Finding) -> dict[str, Any]:
        texts = {key: getattr(finding, key) for key in ("name", "message", "cost", "fix", "saving", "argument")}
        return texts | {"place": self.places.number(finding.source)}

    def _program(self, printed: Listing, manual: Mapping[Value, tuple[str, ...]]) -> dict[str, Any]:
        numbers = self._numbers
        halves = list(map(_halves, printed.lines))
        tails: dict[str, int] = {}
        owners = (annotated_op(op, numbers) for op in printed.ops)
        results = (
            op.result if op and op.results and text.lstrip().startswith("%") else None
            for text, op in zip(printed.lines, printed.ops)
        )
        return {
            "head": [head for head, _ in halves],
            "tail": [tails.setdefault(tail, len(tails)) for _, tail in halves],
            "tails": list(tails),
            "op": [-1 if op is None else numbers[op] for op in owners],
            "type": [-1 if v is None else self.types.number(v.type, v.sharding, manual.get(v, ())) for v in results],
        }


def _halves(line: str) -> tuple[str, str]:
    """Cuts after the last value. The attributes and types that follow repeat in every layer, and are sent once."""
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE - 200]} … {line[-190:]}"
    at = line.find(" ", line.rfind("%"))
    return line[:at], line[at:]
