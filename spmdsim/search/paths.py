"""Says which spec each of many arrays has, in a few rules by path.

    params/layers/0/up    opt_state/mu/layers/0/up    params/layers/1/up    ...        are all        "up"

A rule is a glob that must match the end of a path, so the one for a weight covers its optimizer's moments too. The
first rule that matches wins.
"""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Iterator, Mapping

from spmdsim.analysis.names import fold_numbers
from spmdsim.sharding.spec import Spec

_KEY = re.compile(r"""\[(?:'(.*?)'|"(.*?)"|<flat index (\d+)>|(.*?))\]|\.?([^\[.]+)""")


def keys_of(name: str) -> list[str]:
    """`state['layers'][0].up` has the keys state, layers, 0 and up."""
    return ["".join(groups) for groups in _KEY.findall(name)]


def rules_for(specs: Mapping[str, Spec | None]) -> dict[str, Spec | None]:
    """For paths such as `state/layers/0/up`. Those with None are to match no rule, or else one that has None."""
    patterns = dict.fromkeys(pattern for path, spec in specs.items() if spec is not None for pattern in _patterns(path))
    slashed = [f"/{path}" for path in specs]
    matched = {pattern: {path[1:] for path in fnmatch.filter(slashed, f"*/{pattern}")} for pattern in patterns}
    left, rules = set(specs), dict[str, Spec | None]()

    def is_of_one_spec(paths: set[str]) -> bool:
        return len({specs[path] for path in paths}) == 1

    always_right = {pattern for pattern, paths in matched.items() if is_of_one_spec(paths)}
    while wanted := {path for path in left if specs[path] is not None}:
        usable = [pattern for pattern, paths in matched.items() if paths & wanted and is_of_one_spec(paths & left)]
        if usable:
            rule = max(usable, key=lambda each: (each in always_right, len(matched[each] & left), -each.count("/")))
            covered = matched[rule] & left
        else:  # Every pattern for what is left would also match a longer path.
            longest = max(sorted(left), key=len)
            rule, covered = glob.escape(longest), {longest}
        rules[rule] = specs[min(covered)]
        left -= covered
    order = {path: position for position, path in enumerate(specs)}
    if not always_right.issuperset(rules):  # Their order decides which applies.
        return rules
    return dict(sorted(rules.items(), key=lambda rule: min(order[path] for path in matched[rule[0]])))


def _patterns(path: str) -> Iterator[str]:
    """Each end of a path and each start, for that one layer and for any."""
    keys = glob.escape(path).split("/")
    ends = ["/".join(keys[start:]) for start in range(len(keys))]
    starts = ["/".join([*keys[:stop], "*"]) for stop in range(1, len(keys))]
    for pattern in (*ends, *starts):
        if re.search(r"[^\W\d]", pattern):
            yield from (pattern, fold_numbers(pattern))
    yield from (f"{word[0]}*" for word in [re.match(r"[A-Za-z]{3,}(?=_|$)", keys[-1])] if word)
    yield from (f"{fold_numbers('/'.join(keys[:-1]))}/{keys[-1]}",) if len(keys) > 1 else ()
