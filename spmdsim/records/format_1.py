"""Opens what release 0.1.0 pickled. A reason was a tuple then, and a collective had its count in two fields."""

from typing import Any

from spmdsim.records.reason import Reason
from spmdsim.records.runs import Runs


class PickledReason(tuple[Any, ...]):
    """Pickle's protocols 0 and 1 make this tuple without calling `__new__`, so `collective` converts it."""

    def __new__(cls, *fields: Any) -> Any:
        return Reason(*fields)


def collective(state: dict[str, Any]) -> dict[str, Any]:
    """Today's fields, from those that were pickled."""
    state["_runs"] = Runs.stored(state.pop("count"), state.pop("_known_trips", None))
    if isinstance(why := state["why"], PickledReason):
        state["why"] = Reason(*why, **vars(why))
    return state
