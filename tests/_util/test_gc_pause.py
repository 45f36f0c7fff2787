import gc
import weakref

import numpy as np
import pytest

import spmdsim
from spmdsim._util import gc_pause
from spmdsim._util.gc_pause import gc_paused
from spmdsim.cli.main import main

SCRIPT = """
import gc, numpy as np
print("collecting:", gc.isenabled())
def step():
    return lambda x: print("collecting:", gc.isenabled()) or x @ x, (np.ones((8, 8), np.float32),)
"""


class Cycle:
    def __init__(self):
        self.parts = [[self] for _ in range(100_000)]


def build():
    with gc_paused():
        return Cycle()


def test_large_results_that_are_dropped_do_not_pile_up():
    built = [weakref.ref(build()) for _ in range(40)]
    assert sum(ref() is not None for ref in built) < 20
    assert gc.isenabled()


def test_using_one_very_large_result_does_not_scan_it(monkeypatch):
    monkeypatch.setattr(gc_pause, "_MOST_UNSCANNED", 60_000)
    paused, scans = gc_pause._Pause(), []
    monkeypatch.setattr(gc, "collect", lambda: scans.append(len(kept)))
    kept = []
    for _ in range(5):
        with paused():
            kept.append(Cycle())
    assert scans == [4]


def test_the_users_settings_are_left_alone():
    mine = Cycle()
    gc.freeze()
    try:
        build()
        assert gc.get_freeze_count() > len(mine.parts)
        gc.disable()
        build()
        assert not gc.isenabled()
    finally:
        gc.unfreeze()
        gc.enable()


@pytest.mark.parametrize("door", [spmdsim.predict, spmdsim.advise])
def test_the_collector_runs_while_the_users_function_is_traced(door):
    seen = []
    door(lambda x: seen.append(gc.isenabled()) or x @ x, np.ones((8, 8)))
    assert seen == [True]


@pytest.mark.parametrize("command", ["predict", "explain", "advise", "verify"])
def test_the_collector_runs_while_a_command_traces(command, tmp_path, capsys):
    (tmp_path / "model.py").write_text(SCRIPT)
    assert main([command, f"{tmp_path / 'model.py'}:step"]) == 0
    assert capsys.readouterr().err.count("collecting: True") == 2
