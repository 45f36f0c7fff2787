"""What each public function and command costs on two saved modules, beside a prediction of the same module.

    python benchmarks/interfaces.py SMALL.mlir LARGE.mlir > benchmarks/interfaces.md

Each figure is CPU time, children included, in a process of its own. A function is first called on a tiny program, so
that its imports are not counted. The large module is not run or compiled.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

FUNCTIONS = [
    "predict(path, platform='gpu').optimized()",
    "plan.collectives",
    "plan.annotated, plan.partitioned",
    "plan.in_shardings, plan.out_shardings",
    "str(plan)",
    "plan.explain()",
    "plan.findings",
    "plan.memory",
    "str(plan.cost('h100'))",
    "plan.overview('h100')",
    "plan.with_shardings(jax.P())",
    "plan.save('plan.json')",
    "plan.save('stages')",
    "plan.save('plan.html')",
    "diff(plan, other, target='h100')",
    "advise(plan, target='h100')",
    "testing.assert_snapshot(plan, path='plan.spmd', update=True)",
    "testing.assert_memory_at_most(plan, budget=1e15)",
    *(f"drawn(plots.{name}(plan))" for name in ("collective", "dataflow", "traffic", "memory")),
    "drawn(plots.schedule(plan, target='h100'))",
]
RUNNING = ["plan.verify()", "plan.trace()", "observe(path, platform='gpu')", "compare(path)"]
COMMANDS = [
    "predict MODULE --platform gpu",
    "predict MODULE --target h100",
    "predict MODULE --target h100 --full",
    "predict MODULE --target h100 --json",
    "explain MODULE --platform gpu --why",
    "report MODULE --target h100",
    "diff MODULE --platform gpu",
    "advise MODULE --target h100",
]
RUNNING_COMMANDS = ["verify MODULE", "observe MODULE --platform gpu", "compare MODULE"]
OTHER_COMMANDS = ["--help", "demo", "explain A[I,J@x]*B[J@x,K]->C[I,K] --mesh x=8", "fuzz --count 5"]
TINY = """module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%a: tensor<4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<4xf32> {
    %0 = stablehlo.reverse %a, dims = [0] : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}"""


def cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])


def time_function(statement, path):
    import jax

    import spmdsim

    names = {name: getattr(spmdsim, name) for name in spmdsim.__all__}
    names |= {"jax": jax, "drawn": lambda ax: ax.figure.savefig("picture.png")}
    Path("tiny.mlir").write_text(TINY)
    for names["path"] in (Path("tiny.mlir"), Path(path)):
        for name in ("plan", "other"):
            if name in statement:
                names[name] = spmdsim.predict(names["path"], platform="gpu").optimized()
        start = cpu_seconds()
        eval(statement, names)
    print(cpu_seconds() - start)


def run(*words):
    with tempfile.TemporaryDirectory() as folder:
        start, environment = cpu_seconds(), os.environ | {"MPLBACKEND": "agg", "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return cpu_seconds() - start, done.stdout


def function(statement, path):
    return float(run(__file__, path, path, "--function", statement)[1].split()[-1])


def command(line, path):
    """The better of two, since the first may have to compile Python."""
    words = [path if word == "MODULE" else word for word in line.split()]
    return min(run("-m", "spmdsim", *words)[0] for _ in range(2))


def table(heading, measure, for_both, for_the_small, paths):
    """The first row is in seconds, and the others are multiples of it."""
    units = [min(measure(for_both[0], path) for _ in range(3)) for path in paths]
    print(f"\n| {heading} | {' | '.join(Path(path).stem for path in paths)} |\n| --- | --: | --: |")
    print(f"| `{for_both[0]}` | {units[0]:.2f} s | {units[1]:.2f} s |")
    for each in (*for_both[1:], *for_the_small):
        cells = [f"{measure(each, path) / unit:.1f}×" for path, unit in zip(paths[: 1 + (each in for_both)], units)]
        print(f"| `{each}` | {' | '.join([*cells, ''][:2])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs=2, type=os.path.abspath)
    parser.add_argument("--function", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.function:
        sys.exit(time_function(options.function, options.modules[0]))
    print(f"# What each interface costs\n\nWritten by `interfaces.py`, with jax {version('jax')}", end=" ")
    print(f"and Python {platform.python_version()}. Each row is a multiple of its table's first.")
    table("function", function, FUNCTIONS, RUNNING, options.modules)
    table("`spmdsim`", command, COMMANDS, RUNNING_COMMANDS + OTHER_COMMANDS, options.modules)
