"""How much sooner `predict` answers than XLA does. Prints a table and draws a plot.

    python benchmarks/speed.py [--quick] [--plot speed.png]

Every time comes from a fresh process with cold caches, which has imported its libraries and lowered the program before
the clock starts. Only the ratios mean anything beyond this machine.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Figures = dict[str, float]


def measure(task: str, workload: str, data: int, model: int, layers: int) -> Figures:
    """Runs in the child."""
    import jax
    import numpy as np
    import workloads
    from jax.sharding import AbstractMesh, AxisType, Mesh

    names = ("data", "model")
    if task not in ("compile", "stopped"):
        mesh: Any = AbstractMesh((data, model), names, axis_types=(AxisType.Auto,) * 2)
    else:
        jax.config.update("jax_num_cpu_devices", data * model)
        mesh = Mesh(np.array(jax.devices()).reshape(data, model), names)
    start = time.perf_counter()
    function, args = workloads.WORKLOADS[workload](mesh, *([layers] if layers else []))
    lowered = function.trace(*args).lower(lowering_platforms=("cuda" if "gpu" in task else "cpu",))
    figures = {"lower": time.perf_counter() - start}
    return figures | TASKS[task](lowered)


def time_prediction(lowered: Any) -> Figures:
    from jax.sharding import PartitionSpec

    from spmdsim import predict

    before = peak_memory()
    start = time.perf_counter()
    plan = predict(lowered)
    collectives = len(plan.collectives)
    seconds, memory = time.perf_counter() - start, peak_memory()
    module = plan._prediction.program.module
    change = {module.main.arg_names[-1]: PartitionSpec()}
    start = time.perf_counter()
    len(plan.with_shardings(change).collectives)
    again = time.perf_counter() - start
    ops = sum(1 for _ in module.walk())
    return {"seconds": seconds, "again": again, "ops": ops, "collectives": collectives,
            "memory": memory - before, "process": memory}  # fmt: skip


def time_gpu_prediction(lowered: Any) -> Figures:
    from spmdsim import predict

    return {"seconds": timed(lambda: len(predict(lowered, platform="gpu").optimized().collectives))}


def time_gpu_compiler(lowered: Any) -> Figures:
    """From the moment when XLA has the parsed module to the one when it writes its final collectives."""
    from spmdsim import observe

    return {"seconds": observe(lowered, platform="gpu", stage="final", timeout=1800).seconds}


def time_what_follows(lowered: Any) -> Figures:
    """Each on a new plan, so that it pays for all that it needs but the finished program."""
    from jax.sharding import PartitionSpec

    from spmdsim import predict

    def finished() -> Any:
        return predict(lowered, platform="gpu").optimized()

    figures = {"seconds": timed(finished)}
    names = finished()._prediction.program.module.main.arg_names
    with tempfile.TemporaryDirectory() as folder:
        uses = {
            "the printed cost": lambda plan: str(plan.cost("h100")),
            "link_bytes": lambda plan: plan.cost("h100").link_bytes,
            "findings": lambda plan: plan.findings,
            "the HTML report": lambda plan: plan.save(Path(folder, "report.html")),
            "with_shardings, by every name": lambda plan: plan.with_shardings(dict.fromkeys(names, PartitionSpec())),
        }
        return figures | {name: timed(partial(use, finished())) for name, use in uses.items()}


def time_tries(lowered: Any, how: str) -> Figures:
    """The mean of 20 changes, each to one weight of every layer, from a new plan."""
    from spmdsim import predict
    from spmdsim.cost.estimate import cost
    from spmdsim.search.edits import Edit
    from spmdsim.search.estimates import Estimator
    from spmdsim.search.trying import predict_with

    given, price = predict(lowered, platform="gpu")._prediction, partial(cost, target="h100")
    names, specs = given.program.module.main.arg_names, [(), ("model",), ("data",), (None, "data"), ("model", "data")]
    edits = [
        Edit({i: (*spec, None, None, None)[:rank] for i, name in enumerate(names) if name.endswith(f"['{weight}']")})
        for weight, rank in {"q": 3, "gate": 2, "up": 2, "down": 2}.items()
        for spec in specs
    ]
    whole, estimated = lambda edit: price(predict_with(edit, given)), Estimator(given, price).estimate
    return {"seconds": timed(lambda: [(whole if how == "whole" else estimated)(e).peak_memory for e in edits]) / 20}


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_compilation(lowered: Any) -> Figures:
    return {"seconds": timed(lowered.compile)}


def time_stopped(lowered: Any) -> Figures:
    """XLA cannot be told to stop, so it compiles in a thread, and we leave when the pass after partitioning starts."""
    import threading

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning|sub-byte-size-setter"}
        compiling = threading.Thread(target=lambda: lowered.compile(compiler_options=options), daemon=True)
        start = time.time()
        compiling.start()
        while not list(Path(folder).glob("*sub-byte-size-setter*")) and compiling.is_alive():
            time.sleep(0.02)
        (dump,) = Path(folder).glob("*after_*spmd-partitioning.*.txt")
        return {"seconds": dump.stat().st_mtime - start}


TASKS = {
    "predict": time_prediction,
    "stopped": time_stopped,
    "compile": time_compilation,
    "predict for gpu": time_gpu_prediction,
    "gpu compiler": time_gpu_compiler,
    "after a gpu prediction": time_what_follows,
    "gpu tries, whole": partial(time_tries, how="whole"),
    "gpu tries, estimated": partial(time_tries, how="estimated"),
}


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_children(repeats: int, *jobs: tuple[Any, ...]) -> list[Figures]:
    """For each job, the median of each figure. The jobs take turns, so that a slow spell of the machine meets all."""
    rounds = [[json.loads(output(__file__, "--child", json.dumps(job))) for job in jobs] for _ in range(repeats)]
    return [{name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds)]


def output(*argv: str) -> str:
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    return subprocess.run([sys.executable, *argv], stdout=subprocess.PIPE, text=True, env=quiet, check=True).stdout


def import_seconds(statement: str) -> float:
    program = f"import jax, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return statistics.median(float(output("-c", program)) for _ in range(3))


def depths(layers: int) -> dict[str, int]:
    return {"transformer": layers, "scanned": layers, "scanned by 4": layers, "stencil": 0, "bisection": 0}


def against_the_gpu_compiler(layers: int, repeats: int) -> None:
    print("\n| workload | predict and optimize for GPU | XLA for GPU, stopped at its final collectives |")
    print("| --- | --: | --: |")
    for workload, depth in depths(layers).items():
        jobs = ((task, workload, 4, 4, depth) for task in ("predict for gpu", "gpu compiler"))
        ours, theirs = (figures["seconds"] for figures in in_children(repeats, *jobs))
        print(f"| {workload} | {ours:.3f} s | {theirs:.2f} s ({theirs / ours:.1f}×) |", flush=True)


def what_follows(layers: int, repeats: int) -> None:
    print("\n| in predictions' time, for GPU | on 16 devices | on 8,192 |\n| --- | --: | --: |")
    jobs = (("after a gpu prediction", "transformer", *mesh, layers) for mesh in ((4, 4), (1024, 8)))
    few, many = in_children(repeats, *jobs)
    for name in list(few)[2:]:
        print(f"| {name} | {few[name] / few['seconds']:.1f} | {many[name] / many['seconds']:.1f} |")
    jobs = ((f"gpu tries, {how}", "transformer", 4, 4, max(layers, 16)) for how in ("whole", "estimated"))
    for how, tried in zip(("predicted whole", "estimated from a few layers"), in_children(repeats, *jobs)):
        print(f"| a priced change, {how} | {tried['seconds'] / few['seconds']:.2f} | |")


def against_xla(layers: int, repeats: int) -> dict[str, Figures]:
    print("| workload | ops | collectives | trace and lower | predict | XLA stopped | XLA compile |")
    print("| --- | --: | --: | --: | --: | --: | --: |")
    times = {}
    for workload, depth in depths(layers).items():
        ours, *peers = in_children(
            repeats, *((task, workload, 4, 4, depth) for task in ("predict", "stopped", "compile"))
        )
        seconds, stopped, compiled = (figures["seconds"] for figures in (ours, *peers))
        print(
            f"| {workload} | {ours['ops']:,.0f} | {ours['collectives']:,.0f} | {ours['lower']:.2f} s | {seconds:.3f} s"
            f" | {stopped:.2f} s ({stopped / seconds:.1f}×) | {compiled:.2f} s ({compiled / seconds:.1f}×) |",
            flush=True,
        )
        times[workload] = {"predict": seconds, "XLA stopped after partitioning": stopped, "XLA compile": compiled}
    return times


def scaling(layers: int, repeats: int) -> None:
    few, many = in_children(repeats, *(("predict", "transformer", *mesh, layers) for mesh in ((2, 4), (256, 32))))
    small, large = in_children(repeats, *(("predict", "transformer", 4, 4, n) for n in (layers // 2, 5 * layers)))
    print(f"\n8,192 devices against 8: {many['seconds'] / few['seconds']:.2f}× the time")
    print(f"with_shardings against the first prediction: {few['again'] / few['seconds']:.2f}× the time")
    ratio = {name: large[name] / max(small[name], 1e-9) for name in large}
    print(
        f"{large['ops']:,.0f} ops against {small['ops']:,.0f} ({ratio['ops']:.1f}×): "
        f"{ratio['seconds']:.1f}× the time and {ratio['memory']:.1f}× the memory, which is "
        f"{large['memory'] / 2**20:.0f} MiB ({large['process'] / 2**20:.0f} MiB with JAX and the Lowered)"
    )
    for statement in ("import spmdsim", "from spmdsim import predict"):
        print(f"`{statement}` after `import jax`: {1000 * import_seconds(statement):.0f} ms")


def draw(times: dict[str, Figures], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for i, (peer, colour) in enumerate(zip(times["transformer"], ("#0072B2", "#E69F00", "#999999"))):
        seconds = [row[peer] for row in times.values()]
        bars = axes.barh([n + 0.27 * (i - 1) for n in range(len(times))], seconds, 0.25, label=peer, color=colour)
        axes.bar_label(bars, [f"{s:.2g} s" for s in seconds], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="seconds, from a Lowered", title=title, yticks=range(len(times)), yticklabels=times)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="4 layers in place of 32, and one run of each")
    parser.add_argument("--repeats", type=int, default=5, help="fresh processes for each time (default 5)")
    parser.add_argument("--plot", default="speed.png", help="where to draw the plot (default speed.png)")
    parser.add_argument("--no-gpu", action="store_true", help="leave out XLA's GPU compiler, if it is not installed")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*json.loads(options.child))), flush=True)
        os._exit(0)  # XLA may still be compiling
    from importlib.metadata import version

    layers, repeats = (4, 1) if options.quick else (32, options.repeats)
    title = f"jax {version('jax')}, 16 devices, {layers} layers, {os.cpu_count()} cores"
    print(f"{title}\n")
    draw(against_xla(layers, repeats), title, options.plot)
    if not options.no_gpu:
        against_the_gpu_compiler(layers, repeats)
    what_follows(layers, repeats)
    scaling(layers, repeats)


if __name__ == "__main__":
    main()
