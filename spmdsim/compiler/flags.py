"""The settings that XLA really gets, and which of them the simulation follows.

They come from XLA_FLAGS, for a TPU from LIBTPU_INIT_ARGS, from JAX's config, from `jax.jit(compiler_options=...)` and
from `predict`, and a later one wins. Some are modelled. Others can change the result and are not, so they get a caveat.
The rest, such as those for dumps and those that switch off what is not simulated anyway, are left in peace.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from spmdsim._util import files
from spmdsim.errors import InputError

_DEFAULT_THRESHOLD = 30 * 1024 * 1024 + 7
_EFFORTS = {
    "optimization_level": "UNKNOWN",
    "memory_fitting_level": "O2",
    "exec_time_optimization_effort": 0.0,
    "memory_fitting_effort": 0.0,
}
"""The options that are also JAX's settings, with `jax_` in front, and their defaults."""
_LEVELS = {0: "UNKNOWN", 9: "O0", 19: "O1", 29: "O2", 39: "O3"}
_LISTS = ("xla_disable_hlo_passes", "xla_enable_hlo_passes_only")
_FLAG = re.compile(r"""\s*(?:(-[\w-]*=)(?:'([^']*)'?|"((?:\\.|[^"])*)"?)|(-\S*))""", re.DOTALL)

OLDER_NAMES = {
    f"xla_gpu_enable_pipelined_{kind}": f"xla_gpu_pipeline_{kind}"
    for kind in ("all_gather", "all_reduce", "reduce_scatter")
}
"""The pipeliner's switches, and the flags that took their place. True is `on`, and false is `default`."""
_CHOICES = {
    **dict.fromkeys(OLDER_NAMES.values(), ("collective_pipelining_mode_", ("default", "off", "on", "explicit"))),
    "xla_gpu_enable_while_loop_unrolling": (
        "while_loop_unrolling_",
        ("no_unroll", "double_buffer", "full_unroll", "auto_unroll", "manual_unroll"),
    ),
}
"""For each flag that is an enum, what may stand before a value, and the values in the order of their numbers."""

_ASYNC = "xla_gpu_disable_async_collectives"
ASYNC_ON_TPU = {
    "all_gather": (
        "xla_enable_async_all_gather",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
        "xla_tpu_enable_sparse_core_collective_offload_all_gather",
    ),
    "all_reduce": (
        "xla_tpu_enable_async_collective_fusion_fuse_all_reduce",
        "xla_enable_async_all_reduce",
        "xla_tpu_enable_sparse_core_collective_offload_all_reduce",
    ),
    "reduce_scatter": (
        "xla_tpu_enable_async_collective_fusion_fuse_reduce_scatter",
        "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter",
    ),
    "all_to_all": ("xla_tpu_enable_async_all_to_all",),
    "ragged_all_to_all": ("xla_tpu_enable_async_ragged_all_to_all",),
    "collective_permute": ("xla_enable_async_collective_permute",),
}
"""For each kind of collective, the flags of which any one lets a TPU compute beside it."""
_SWITCHES = {"true": True, "1": True, "enabled": True, "false": False, "0": False, "disabled": False}

_BEARS_ON_THE_RESULT = re.compile(
    "all_gather|all_reduce|reduce_scatter|all_to_all|collective|pipelin|einsum|spmd|shardy|sdy_|while_loop|dot_merger"
    "|hlo_passes|ragged_dot|enzyme_comms|excess_precision|interconnect"
    "|memory_fitting|latency_hiding_scheduler$|pgle_profile|overlap_limit"
)
_DOES_NOT = re.compile(
    "dump|async|collective_offload|timeout|nccl|stream|resource_limit|xla_cpu_|command_buffer|cliques|keep_shardings|auto_spmd"
)
_AS_SIMULATED = (
    (re.compile("xla_tpu_enable_latency_hiding_scheduler|xla_allow_excess_precision"), ("true", "1")),
    (re.compile("memory_fitting_level"), ("unknown", "o2")),
    (
        re.compile(r"(?!xla_tpu_)\w*(_enable_|_disable_|_gpu_pipeline_|_dot_merger_|_effort)\w*"),
        ("", "false", "0", "0.0", "off", "default"),
    ),
)
"""The first pattern that fits a name has the values with which XLA does what is simulated."""
_CHANGES_NO_COLLECTIVE = re.compile(
    "remat|autotun|config-assigner|fusion|gemm|cudnn|cublas|triton|verifier|command-buffer|copy-insertion|schedul"
)


@dataclass(frozen=True)
class Flags:
    """The flags that are modelled, under XLA's names and with its defaults. `others` has the rest, and their text."""

    xla_disable_hlo_passes: frozenset[str] = frozenset()
    xla_gpu_all_gather_combine_threshold_bytes: int = _DEFAULT_THRESHOLD
    xla_gpu_all_reduce_combine_threshold_bytes: int = _DEFAULT_THRESHOLD
    xla_gpu_reduce_scatter_combine_threshold_bytes: int = _DEFAULT_THRESHOLD
    xla_gpu_collective_permute_combine_threshold_bytes: int = _DEFAULT_THRESHOLD
    xla_gpu_enable_all_gather_combine_by_dim: bool = False
    xla_gpu_enable_reduce_scatter_combine_by_dim: bool = False
    xla_gpu_enable_reassociation_for_converted_ar: bool = True
    xla_gpu_enable_while_loop_reduce_scatter_code_motion: bool = False
    xla_gpu_threshold_for_windowed_einsum_mib: int = 100_000
    xla_gpu_operand_bytes_threshold_for_windowed_einsum: int = -1
    xla_gpu_multi_streamed_windowed_einsum: bool = True
    xla_jf_spmd_threshold_for_windowed_einsum_mib: int = 256
    xla_tpu_enable_windowed_einsum_for_all_gather: bool = True
    xla_tpu_enable_windowed_einsum_for_reduce_scatter: bool = True
    xla_gpu_pipeline_all_gather: str = "default"
    xla_gpu_pipeline_all_reduce: str = "default"
    xla_gpu_pipeline_reduce_scatter: str = "on"
    xla_gpu_enable_pipelined_host_offloading: bool = False
    xla_gpu_enable_while_loop_double_buffering: bool = False
    xla_gpu_enable_while_loop_unrolling: str = "auto_unroll"
    xla_gpu_enable_latency_hiding_scheduler: bool | None = None
    xla_gpu_enable_analytical_sol_latency_estimator: bool = True
    xla_gpu_disable_async_collectives: frozenset[str] = frozenset()
    xla_gpu_memory_limit_slop_factor: int = 95
    optimization_level: str = "UNKNOWN"
    exec_time_optimization_effort: float = 0.0
    others: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def of(given: Mapping[str, Any]) -> Flags:
        defaults = {field.name: field.default for field in dataclasses.fields(Flags) if field.name != "others"}
        given = dict(itertools.starmap(_by_newer_name, given.items()))
        modelled = {name: _parsed(name, value, defaults[name]) for name, value in given.items() if name in defaults}
        return Flags(**modelled, others=tuple((name, str(given[name])) for name in given if name not in defaults))

    @property
    def has_windowed_einsums(self) -> bool:
        """On a GPU they are off unless one of their thresholds is lowered."""
        is_lowered = self.xla_gpu_threshold_for_windowed_einsum_mib < Flags.xla_gpu_threshold_for_windowed_einsum_mib
        return is_lowered or self.xla_gpu_operand_bytes_threshold_for_windowed_einsum >= 0

    @property
    def asynchronous_on_tpu(self) -> Iterator[tuple[str, bool]]:
        """The kinds of collective that a flag switches on or off."""
        given = {name: _SWITCHES.get(value.lower()) for name, value in self.others}
        for kind, names in ASYNC_ON_TPU.items():
            if values := {given.get(name) for name in names} - {None}:
                yield kind, True in values

    @property
    def is_above_o0(self) -> bool:
        return self.optimization_level not in ("UNKNOWN", "O0")

    def unmodelled(self, platform: str, optional_passes: frozenset[str]) -> Iterator[str]:
        """A sentence for each setting that may change this back end's program in a way that is not simulated."""
        for name, value in self.others:
            foreign = any(name.startswith(f"xla_{other}_") for other in ("gpu", "tpu") if other != platform)
            if foreign or (platform == "cpu" and name in _EFFORTS) or _is_as_simulated(name, value):
                continue
            if _BEARS_ON_THE_RESULT.search(name) and not _DOES_NOT.search(name):
                yield f"The flag {name} can change XLA's collectives, their overlap or the peak, and is not simulated."
        if platform == "tpu" and (self.is_above_o0 or self.exec_time_optimization_effort):
            yield "What a TPU's compiler does at a higher optimization level or effort is not simulated."
        if platform == "gpu" and self.xla_gpu_enable_while_loop_unrolling == "manual_unroll":
            yield "Manual unrolling, under the flag xla_gpu_enable_while_loop_unrolling, is not simulated."
        for name in sorted(self.xla_disable_hlo_passes - optional_passes):
            if not _CHANGES_NO_COLLECTIVE.search(name):
                yield f"The flag xla_disable_hlo_passes names {name}, which the simulation cannot leave out."


def _is_as_simulated(name: str, value: str) -> bool:
    values = next((values for names, values in _AS_SIMULATED if names.fullmatch(name)), ())
    return value.lower().rpartition("_mode_")[2] in values


def checked_flags(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A user's `compiler_options`, by names with no dashes in front, and with each level by its name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(
            f"compiler_options is {given!r}. Give a dict of XLA's flags, "
            "such as {'xla_gpu_threshold_for_windowed_einsum_mib': 0}."
        )
    flags = {name.lstrip("-"): value for name, value in given.items()}
    return flags | {name: _level(name, flags[name]) for name in flags if name in _EFFORTS and name.endswith("level")}


def _level(name: str, value: Any) -> str:
    """JAX takes a member of its enum, its name or its number."""
    text = str(getattr(value, "name", value)).upper()
    if (level := _LEVELS.get(int(text), text) if text.isdecimal() else text) not in _LEVELS.values():
        raise InputError(f"The {name} is {value!r}. Give O0, O1, O2 or O3.")
    return level


def flags_of_jax(config: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The compiler options that JAX adds from its own settings, where those are not the defaults."""
    import jax

    config = config or jax.config.values
    values = {name: config.get(f"jax_{name}", default) for name, default in _EFFORTS.items()}
    return checked_flags({name: value for name, value in values.items() if value != _EFFORTS[name]})


def flags_in(words: Iterable[str]) -> dict[str, str]:
    """From words such as `--xla_a=1` and `--xla_b`. A flag with no value is true, and lists of passes add up."""
    flags: dict[str, str] = {}
    for name, equals, value in (word.lstrip("-").partition("=") for word in words):
        flags[name] = f"{flags[name]},{value}" if name in _LISTS and name in flags else value if equals else "true"
    return flags


def words_of_xla_flags(text: str | None = None) -> list[str]:
    """XLA_FLAGS holds flags or names a file of them. XLA stops at the first word that is no flag."""
    text = os.environ.get("XLA_FLAGS", "") if text is None else text
    if text.strip() and not text.lstrip().startswith("-"):
        if not os.path.isfile(text):
            raise InputError(f"XLA_FLAGS is {text[:200]!r}. Begin each flag with --, or name a file that holds them.")
        text = files.decode(files.read_bytes(text))
    words, place = [], 0
    while found := _FLAG.match(text, place):
        words.append(found[4] or found[1] + (found[2] or re.sub(r"\\(.)", r"\1", found[3] or "")))
        place = found.end()
    return words


def flags_of_environment(platform: str = "") -> dict[str, str]:
    for_a_tpu = os.environ.get("LIBTPU_INIT_ARGS", "").split() if platform == "tpu" else []
    return flags_in(words_of_xla_flags()) | flags_in(word for word in for_a_tpu if word.startswith("-"))


def _by_newer_name(name: str, value: Any) -> tuple[str, Any]:
    if name not in OLDER_NAMES:
        return name, value
    return OLDER_NAMES[name], "on" if _parsed(name, value, False) else "default"


def _chosen(name: str, text: str) -> str:
    prefix, values = _CHOICES[name]
    numbered = {str(number): value for number, value in enumerate(values)}
    if (choice := numbered.get(text, text.lower().removeprefix(prefix))) not in values:
        raise InputError(f"The flag {name} is {text!r}. Give one of {', '.join((prefix + v).upper() for v in values)}.")
    return choice


def _kinds_of_collective(words: Iterable[str]) -> frozenset[str]:
    kinds = {kind.replace("_", "").upper(): [kind] for kind in (*ASYNC_ON_TPU, "collective_broadcast")}
    kinds |= {"ALLCOLLECTIVES": [kind for (kind,) in kinds.values()], "NOOP": []}
    if unknown := [word for word in words if word.upper() not in kinds]:
        raise InputError(f"The flag {_ASYNC} names {unknown[0]!r}. Give some of {', '.join(kinds)}.")
    return frozenset(kind for word in words for kind in kinds[word.upper()])


def _parsed(name: str, value: Any, default: Any) -> Any:
    text = str(value).strip()
    if isinstance(default, str):
        return _chosen(name, text) if name in _CHOICES else _level(name, value)
    if isinstance(default, float):
        try:
            return float(text)
        except ValueError:
            raise InputError(f"The flag {name} is {value!r}. Give a number.") from None
    if isinstance(default, frozenset):
        parts = frozenset(part.strip() for part in text.split(",") if part.strip())
        return _kinds_of_collective(parts) if name == _ASYNC else parts
    if isinstance(default, bool | None):
        if text.lower() not in ("true", "false", "1", "0"):
            raise InputError(f"The flag {name} is {value!r}. Give true or false.")
        return text.lower() in ("true", "1")
    if not re.fullmatch(r"[-+]?\d{1,19}", text):
        raise InputError(f"The flag {name} is {value!r}. Give a whole number.")
    return int(text)
