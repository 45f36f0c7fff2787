"""How a partitioner test is written: a mesh, a function, its sharded arguments, and the collectives expected.

    on = On(x=2, y=4)
    assert on.moves(lambda a: on.pin(a, None, "x"), on.arg((16, 8), "x")) == ["all_to_all f32[16,4] x"]

`moves` also checks the collectives against the installed XLA's, and the numbers against the unpartitioned program's.
Every plan here comes from `predict`, which asks XLA. A test that cannot, says why, and conftest.py holds it to that:

    @without_xla("XLA aborts on indices of one byte.", when=before("0.12.1"))
"""

from dataclasses import dataclass

import jax
import pytest
from programs import kit

import spmdsim
from spmdsim.compiler.versions import MEASURED, for_version
from spmdsim.sharding.notation import format_type

BEHAVIOURS, _ = for_version(jax.__version__)


@dataclass
class Current:
    """Of the test that is running."""

    excused: bool = False
    compared: bool = False


CURRENT = Current()


def without_xla(reason, when=True):
    return pytest.mark.without_xla(reason, when)


def before(release):
    return MEASURED.index(BEHAVIOURS.version) < MEASURED.index(release)


def predict(program, *args, platform="cpu", **options):
    """A plan with the collectives that XLA has right after partitioning. If XLA gives no answer, the test fails."""
    plan = spmdsim.predict(program, *args, platform=platform, **options)
    if not CURRENT.excused:
        comparison = spmdsim.compare(plan, numbers=False)
        assert comparison.collectives_agree, str(comparison)
        CURRENT.compared = True
    return plan


class On(kit.On):
    def plan(self, f, *args, platform="cpu", **options):
        """The plan for `f`, which is XLA's, gives the right numbers on seeded inputs, and guesses nothing."""
        plan = predict(f, *args, platform=platform, **options)
        verdict = plan.verify()
        assert verdict, str(verdict)
        assert not [caveat for caveat in plan.caveats if "wrong numbers" not in caveat.message]
        return plan

    def moves(self, f, *args, platform="cpu", **options):
        """Each collective of that plan, in order: its kind, one device's result, and the axes it crosses."""
        collectives = self.plan(f, *args, platform=platform, **options).collectives
        return [f"{c.kind} {format_type(c.dtype, c.shape)} {','.join(c.axes)}" for c in collectives]
