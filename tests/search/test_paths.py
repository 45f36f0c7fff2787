import fnmatch
import random

import pytest

from spmdsim.search.paths import keys_of, rules_for


def test_keys():
    assert keys_of("state['layers'][0].up[<flat index 2>]") == ["state", "layers", "0", "up", "2"]


def test_one_rule_covers_all_layers_and_the_optimizers_state():
    paths = [f"{root}/layers/{i}" for root in ("params", "opt/mu", "opt/nu") for i in range(12)]
    leaves = {"up": (None, "x"), "down": ("x", None), "scale": None}
    specs = {f"{path}/{leaf}": spec for path in paths for leaf, spec in leaves.items()}
    assert rules_for(specs) == {"up": (None, "x"), "down": ("x", None)}


@pytest.mark.parametrize("seed", range(20))
def test_the_first_rule_that_matches_gives_every_path_its_spec(seed):
    draw = random.Random(seed)
    keys = ["a", "b", "w1", "w2", "0", "1", "x*", "[y]"]
    paths = ("/".join(["root", *draw.choices(keys, k=draw.randint(1, 3))]) for _ in range(25))
    specs = {path: draw.choice([None, ("x",), ("y",)]) for path in paths}
    rules = rules_for(specs).items()
    for path, spec in specs.items():
        assert next((given for rule, given in rules if fnmatch.fnmatchcase(f"/{path}", f"*/{rule}")), None) == spec
