"""The flags that `predict` and `explain` share: which collectives to show, which findings fail, and on what target."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from spmdsim._util.gc_pause import gc_paused
from spmdsim.cli import common
from spmdsim.errors import InputError
from spmdsim.records.gaps import CUT_SHORT, is_cut_short

if TYPE_CHECKING:
    from spmdsim.plan import Plan
    from spmdsim.records.collective import Collectives
    from spmdsim.records.finding import Findings

_FILTERS = {
    "kind": "one kind, such as all_gather",
    "axis": "those over this mesh axis",
    "scope": "those in this named scope; * is any number",
    "argument": "those that move an argument or result with this in its path",
    "phase": "forward, recomputed or backward",
}
_FOR_THE_REST = "--full adds every line, finding and collective, and what fills the memory."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_final_arguments(parser)
    chosen = parser.add_argument_group("choosing collectives")
    for name, text in _FILTERS.items():
        chosen.add_argument(f"--{name}", help=text)
    chosen.add_argument("--rows", type=int, metavar="N", help="rows of the summary; 0 for all (default 12)")
    chosen.add_argument(
        "--skip", action="append", default=[], metavar="NAME", help="look past this helper file or function"
    )
    found = parser.add_argument_group("findings")
    found.add_argument(
        "--fail-on", action="append", default=[], metavar="NAMES", help="exit with 1 on these, or on any"
    )
    found.add_argument(
        "--allow", action="append", default=[], metavar="NAMES", help="hide these: NAME or NAME@FILE:LINE"
    )
    cost = parser.add_argument_group("cost")
    cost.add_argument(
        "--target", help="price the plan: tpu-v5e, h100, tpu-v5e:8x4 for a slice's shape, or a .toml file"
    )
    cost.add_argument("--full", action="store_true", help="with a target: every line, finding and collective")
    cost.add_argument(
        "--place", action="append", default=[], metavar="AXIS=ON", help="such as data=network or model=X,Y"
    )
    cost.add_argument("--model-flops", type=float, metavar="N", help="of one step on all devices, to print the MFU")


def check(options: argparse.Namespace) -> None:
    """Refuses bad flags before the program is loaded, which can take a while."""
    from spmdsim.cost import targets
    from spmdsim.records.finding import check_patterns

    check_patterns(split([*options.allow, *options.fail_on]))
    if target := common.target_of(options):
        targets.load(target)
    elif options.place:
        raise InputError("--place says where axes lie on a target. Name one too, as in --target tpu-v5e.")
    elif options.model_flops is not None:
        raise InputError("--model-flops gives the MFU on a target. Name one too, as in --target h100.")
    for entry in options.place:
        if "=" not in entry:
            raise InputError(f"--place {entry} names no physical axis. Write it as data=network or model=X,Y.")


class Review:
    """A plan as the flags ask to see it."""

    def __init__(self, plan: Plan, options: argparse.Namespace) -> None:
        self.plan = common.at_chosen_stage(plan, options)
        self.filters = {name: getattr(options, name) for name in _FILTERS}
        self._options = options
        placement = {name: on.split(",") for name, _, on in (entry.partition("=") for entry in options.place)}
        self.target = common.target_of(options)
        machine: dict[str, Any] = {"placement": placement, "model_flops": options.model_flops}
        self.cost = self.plan.cost(self.target, **machine) if self.target else None

    def chosen(self) -> Collectives:
        from spmdsim.report import text

        return text.select(self.plan._prediction, self.plan.collectives, **self.filters)

    @gc_paused()
    def summary(self, *, alone: bool = True, with_findings: bool = True) -> str:
        """With no flag that shapes it, this is `print(plan)`."""
        from spmdsim.report import text

        options, prediction = self._options, self.plan._prediction
        allow = split(options.allow) if with_findings else ["any"]
        if not any([*self.filters.values(), options.skip, allow, self.target, options.full, options.rows is not None]):
            return text.table(prediction, alone=alone)
        rows = (None if options.full else text.ROWS) if options.rows is None else options.rows or None
        hidden = {"skip": options.skip, "allow": allow}
        return text.summary(prediction, **self.filters, **hidden, rows=rows, target=self.cost, alone=alone)

    @gc_paused()
    def answer(self, found: Findings) -> str:
        """What there is to say with a target. A flag that chooses collectives asks for their table instead of lines."""
        from spmdsim.analysis.names import helpers
        from spmdsim.report import screen

        assert self.cost
        options, full = self._options, self._options.full
        if any(self.filters.values()) or options.rows is not None:
            parts = [screen.opening(self.cost, found), *(f"! {finding}" for finding in found)]
        else:
            parts = [screen.screen(self.cost, found, helpers(self.plan._prediction, options.skip), full=full)]
            if not full:
                return f"{parts[0]}\n{_FOR_THE_REST}"
        return "\n\n".join([*parts, self.summary(alone=False, with_findings=bool(found)), str(self.cost)])

    def findings(self) -> Findings:
        from spmdsim.search.findings import findings

        options = self._options
        return findings(self.plan._prediction, allow=split(options.allow), skip=options.skip, target=self.cost)

    def failures(self) -> Findings:
        """The findings that `--fail-on` names."""
        from spmdsim.records.finding import Findings

        if self._options.fail_on and is_cut_short(self.plan.caveats):
            raise InputError(f"{CUT_SHORT}, so --fail-on cannot pass. Give the whole dump.")
        return self.findings().only(*split(self._options.fail_on)) if self._options.fail_on else Findings()

    def to_json(self) -> dict[str, Any]:
        """The stored record, with only the collectives that pass the filters."""
        from spmdsim.report import stored

        record, chosen = stored.prediction_to_json(self.plan._prediction), self.chosen()
        wanted, entries = set(map(id, chosen)), zip(self.plan.collectives, record["collectives"], strict=True)
        listed = [entry for c, entry in entries if id(c) in wanted]
        cost = {"cost": self.cost.to_json()} if self.cost else {}
        return record | {"collectives": listed, "bytes_sent": chosen.total_bytes} | cost


def split(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]
