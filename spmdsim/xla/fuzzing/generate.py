"""Random sharded programs, each fixed by its seed.

A program is a chain of steps. Each is drawn by one of the functions below, from the value before it and whatever
earlier values or new arguments it wants. The generator works out shapes itself, so a seed gives the same program under
every version of jax.

Rounding differs between devices, and an op such as argmax would turn that into a different answer. So such ops are
drawn only for *exact* values: those that have so far been moved around and never rounded.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.xla.fuzzing.recipe import Argument, Recipe, Shape, Spec, Step

MESHES = (
    *[(4,), (3,), (6,), (8,)],
    *[(2, 2), (2, 4), (4, 2), (2, 3), (3, 2), (3, 3), (2, 6), (6, 2), (3, 4), (4, 4), (1, 4), (4, 1)],
    *[(2, 2, 2), (2, 2, 3), (2, 3, 2), (2, 4, 2), (2, 1, 4), (1, 3, 2), (2, 2, 2, 2), (2, 1, 2, 3), (1, 2, 2, 2)],
)
_MAX_ELEMENTS = 20_000
_MAX_RANK = 4


class Value(NamedTuple):
    name: str
    shape: Shape
    exact: bool = True


class Drawn(NamedTuple):
    """A step's code and shape, and its inputs after the first. `moves` says that it rounds nothing."""

    code: str
    shape: Shape
    others: tuple[Value, ...] = ()
    moves: bool = False
    spec: Spec | None = None
    body: tuple[Step, ...] = ()


class Draw(random.Random):
    """The state of one program that is being drawn."""

    def start(self) -> None:
        self.mesh = tuple(zip("xyzw", self.choice(MESHES)))
        self.gradient = self.random() < 0.3
        self.arguments: list[Argument] = []
        self.visible: list[Value] = []
        self.steps = self.depth = 0

    def size(self) -> int:
        """Usually one that some of the mesh's axes divide."""
        if self.random() < 0.2:
            return self.choice([1, 2, 3, 4, 5, 6, 7, 8, 12])
        base = math.prod(size for _, size in self.mesh if self.random() < 0.85)
        return max(2, base * self.choice([1, 1, 2] if base > 6 else [1, 2, 2, 3, 4]))

    def spec(self, shape: Shape, even: bool = True) -> Spec:
        sizes, dims = dict(self.mesh), [tuple[str, ...]() for _ in shape]
        for axis in self.sample(list(sizes), len(sizes)):
            if shape and self.random() < 0.75:
                d = self.randrange(len(shape))
                if not even or shape[d] % math.prod(sizes[name] for name in (*dims[d], axis)) == 0:
                    dims[d] += (axis,)
        return tuple(dims)

    def argument(self, shape: Shape, below: int | None = None) -> Value:
        free = self.arguments and self.random() < 0.15
        self.arguments.append(Argument(f"a{len(self.arguments)}", shape, None if free else self.spec(shape), below))
        return Value(self.arguments[-1].name, shape)

    def other(self, shape: Shape) -> Value:
        """An earlier value of this shape, so that values are used twice, or else a new argument."""
        earlier = [value for value in self.visible if value.shape == shape]
        return self.choice(earlier) if earlier and self.random() < 0.6 else self.argument(shape)

    def dimension(self, x: Value) -> tuple[int, int]:
        d = self.randrange(len(x.shape))
        return d, x.shape[d]

    def chain(self, x: Value, length: int, keep_shape: bool = False) -> tuple[Step, ...]:
        steps: list[Step] = []
        while len(steps) < length:
            self.visible.append(x)
            op = self.choices(list(OPS), list(OPS.values()))[0]
            name, arguments = f"v{self.steps}", len(self.arguments)
            self.steps += 1
            drawn = op(self, x)
            shapes = [drawn.shape, *(other.shape for other in drawn.others)] if drawn else []
            if drawn is None or not all(map(_suitable, shapes)) or (keep_shape and drawn.shape != x.shape):
                del self.arguments[arguments:]
                continue
            inputs = (x.name, *(other.name for other in drawn.others))
            steps.append(Step(name, op.__name__, drawn.code, inputs, drawn.shape, drawn.spec, drawn.body))
            x = Value(name, drawn.shape, drawn.moves and all(value.exact for value in (x, *drawn.others)))
        return tuple(steps)


def _suitable(shape: Shape) -> bool:
    return len(shape) <= _MAX_RANK and 0 < math.prod(shape) <= _MAX_ELEMENTS


def generate(seed: int) -> Recipe:
    draw = Draw(f"spmdsim {seed}")
    draw.start()
    first = draw.argument(tuple(draw.size() for _ in range(draw.choice([1, 2, 2, 2, 3, 3]))))
    steps = draw.chain(first, draw.randint(1, 6))
    return Recipe(draw.mesh, tuple(draw.arguments), steps, draw.gradient).without_dead_code()


Op = Callable[[Draw, Value], Drawn | None]
OPS: dict[Op, float] = {}
"""How likely each is. An op returns None if it does not suit the value. Every value has at least one dimension."""


def _op(weight: float) -> Callable[[Op], Op]:
    def register(op: Op) -> Op:
        OPS[op] = weight
        return op

    return register


def _resized(shape: Shape, d: int, *sizes: int) -> Shape:
    return (*shape[:d], *sizes, *shape[d + 1 :])


def _letters(shape: Sequence[int]) -> str:
    return "abcd"[: len(shape)]


@_op(5)
def constraint(r: Draw, x: Value) -> Drawn:
    return Drawn("pin({0}, {spec})", x.shape, moves=True, spec=r.spec(x.shape, even=r.random() < 0.85))


@_op(2)
def unary(r: Draw, x: Value) -> Drawn:
    return Drawn(
        r.choice(["jnp.tanh({0})", "jnp.sin({0})", "{0} * 0.5 + 1", "lax.erf({0})", "jax.nn.gelu({0})"]), x.shape
    )


@_op(4)
def binary(r: Draw, x: Value) -> Drawn:
    shape = r.choice([x.shape, x.shape, x.shape, x.shape[-1:], _resized(x.shape, r.dimension(x)[0], 1)])
    y = r.other(shape)
    codes = ["{0} + {1}", "{1} - {0}", "jnp.tanh({0}) * {1}", *["jnp.where({1} > 0, {0}, {1})"] * y.exact]
    return Drawn(r.choice(codes), x.shape, (y,))


@_op(1)
def iota(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    return Drawn(
        f"jnp.where(lax.broadcasted_iota(int, {x.shape}, {d}) < {r.randint(1, n)}, {{0}}, 0)", x.shape, moves=True
    )


@_op(1)
def broadcast(r: Draw, x: Value) -> Drawn:
    d = r.randint(0, len(x.shape))
    shape = (*x.shape[:d], r.size(), *x.shape[d:])
    return Drawn(f"jnp.broadcast_to(jnp.expand_dims({{0}}, {d}), {shape})", shape, moves=True)


@_op(2)
def transpose(r: Draw, x: Value) -> Drawn | None:
    order = tuple(r.sample(range(len(x.shape)), len(x.shape)))
    shape = tuple(x.shape[d] for d in order)
    return Drawn(f"{{0}}.transpose{order}", shape, moves=True) if order != tuple(sorted(order)) else None


@_op(3)
def reshape(r: Draw, x: Value) -> Drawn | None:
    """Regroups one dimension, or two neighbours, or all."""
    d = r.dimension(x)[0]
    first, last = r.choice([(d, d + 1), (d, d + 2), (d, d + 2), (0, _MAX_RANK)])
    rest, sizes = math.prod(x.shape[first:last]), []
    for _ in range(r.randint(0, 2)):
        sizes.append(r.choice([k for k in range(1, 33) if rest % k == 0]))
        rest //= sizes[-1]
    shape = (*x.shape[:first], *sizes, rest, *x.shape[last:])
    return Drawn(f"{{0}}.reshape({shape})", shape, moves=True) if shape != x.shape else None


@_op(6)
def dot(r: Draw, x: Value) -> Drawn:
    """Each dimension of x is contracted, batched or kept, and the other operand brings one of its own."""
    letters, own = _letters(x.shape), "n"
    contracted = r.sample(letters, min(len(letters), r.choice([1, 1, 1, 2])))
    batch = [c for c in letters if c not in contracted and r.random() < 0.25]
    sizes = dict(zip(letters, x.shape))
    sizes[own] = r.choice([sizes[contracted[0]], r.size()])
    other = "".join(r.sample([*batch, *contracted, own], len(batch) + len(contracted) + 1))
    result = "".join(own if c == contracted[0] else c for c in letters if c not in contracted[1:])
    scale = round(math.sqrt(math.prod(sizes[c] for c in contracted)))
    y = r.other(tuple(sizes[c] for c in other))
    return Drawn(
        f"jnp.einsum('{letters},{other}->{result}', {{0}}, {{1}}) / {scale}", tuple(sizes[c] for c in result), (y,)
    )


@_op(3)
def reduce(r: Draw, x: Value) -> Drawn:
    dims = tuple(sorted(r.sample(range(len(x.shape)), r.randint(1, len(x.shape)))))
    how = r.choice(["mean", "mean", "var", *["max", "min"] * (x.exact or not r.gradient)])
    if len(dims) < len(x.shape) and r.random() < 0.5:
        return Drawn(f"{{0}}.{how}({dims})", tuple(n for d, n in enumerate(x.shape) if d not in dims))
    return Drawn(f"{{0}} - {{0}}.{how}({dims}, keepdims=True)", x.shape)


@_op(1)
def softmax(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    return Drawn(f"jax.nn.softmax({{0}}, {d}) * {min(n, 8)}", x.shape)


@_op(1)
def argmax(r: Draw, x: Value) -> Drawn | None:
    d, n = r.dimension(x)
    return Drawn(f"{{0}} + {{0}}.argmax({d}, keepdims=True) / {n}", x.shape) if x.exact else None


@_op(1)
def cumsum(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    return Drawn(f"lax.cumsum({{0}}, {d}, reverse={r.random() < 0.3}) / {math.isqrt(n)}", x.shape)


@_op(1)
def sort(r: Draw, x: Value) -> Drawn | None:
    if r.gradient and not x.exact:
        return None
    k = r.randint(1, min(x.shape[-1], 4))
    if r.random() < 0.3:
        return Drawn(f"lax.top_k({{0}}, {k})[0]", (*x.shape[:-1], k), moves=True)
    return Drawn(f"jnp.sort({{0}}, {r.dimension(x)[0]})", x.shape, moves=True)


@_op(0.7)
def fft(r: Draw, x: Value) -> Drawn:
    return Drawn(f"jnp.fft.fft({{0}}, axis={r.dimension(x)[0]}, norm='ortho').real", x.shape)


@_op(2)
def slice(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    start = r.randint(0, (n - 1) // 2)
    stop, step = r.randint(start + 1, n), r.choice([1, 1, 1, 2, 3])
    shape = _resized(x.shape, d, len(range(start, stop, step)))
    return Drawn(f"lax.slice_in_dim({{0}}, {start}, {stop}, {step}, {d})", shape, moves=True)


@_op(2)
def pad(r: Draw, x: Value) -> Drawn:
    (d, n), low, high, gap = r.dimension(x), r.randint(0, 4), r.randint(0, 4), r.choice([0, 0, 0, 1, 2])
    if r.random() < 0.4:
        widths = [(low, high) if i == d else (0, 0) for i in range(len(x.shape))]
        mode = r.choice(["wrap", "edge", "reflect"])
        return Drawn(f"jnp.pad({{0}}, {widths}, '{mode}')", _resized(x.shape, d, n + low + high), moves=True)
    low = -1 if n > 2 and r.random() < 0.15 else low
    config = [(low, high, gap) if i == d else (0, 0, 0) for i in range(len(x.shape))]
    return Drawn(f"lax.pad({{0}}, 0.5, {config})", _resized(x.shape, d, n + low + high + gap * (n - 1)), moves=True)


@_op(2)
def roll(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    return Drawn(f"jnp.roll({{0}}, {r.choice([1, -1, r.randint(1, n)])}, {d})", x.shape, moves=True)


@_op(1)
def flip(r: Draw, x: Value) -> Drawn:
    return Drawn(f"jnp.flip({{0}}, {r.dimension(x)[0]})", x.shape, moves=True)


@_op(1.5)
def concatenate(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    y = r.other(_resized(x.shape, d, r.choice([n, r.size()])))
    return Drawn(f"jnp.concatenate([{{0}}, {{1}}], {d})", _resized(x.shape, d, n + y.shape[d]), (y,), moves=True)


def _offset(r: Draw, n: int) -> tuple[str, tuple[Value, ...]]:
    """A constant or an argument, which is at times too large and must be clamped."""
    return (str(r.randint(0, n)), ()) if r.random() < 0.35 else ("{1}", (r.argument((), n + n // 2 + 1),))


@_op(1)
def dynamic_slice(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    (offset, index), size = _offset(r, n), r.randint(1, n)
    return Drawn(
        f"lax.dynamic_slice_in_dim({{0}}, {offset}, {size}, {d})", _resized(x.shape, d, size), index, moves=True
    )


@_op(1.5)
def dynamic_update_slice(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    (offset, index), patch = _offset(r, n), r.other(_resized(x.shape, d, r.choice([1, r.randint(1, n)])))
    code = f"lax.dynamic_update_slice_in_dim({{0}}, {{{len(index) + 1}}}, {offset}, {d})"
    return Drawn(code, x.shape, (*index, patch), moves=True)


@_op(2)
def gather(r: Draw, x: Value) -> Drawn:
    d, n = r.dimension(x)
    if r.random() < 0.35:
        indices = r.argument(_resized(x.shape, d, r.choice([n, r.size()])), n)
        return Drawn(f"jnp.take_along_axis({{0}}, {{1}}, {d})", indices.shape, (indices,), moves=True)
    indices = r.argument(r.choice([(n,), (r.size(),), (r.size(), r.size())]), n)
    return Drawn(f"{{0}}[{':, ' * d}{{1}}]", _resized(x.shape, d, *indices.shape), (indices,), moves=True)


@_op(1.5)
def scatter(r: Draw, x: Value) -> Drawn:
    (d, n), count = r.dimension(x), r.size()
    others = r.argument((count,), n), r.other(_resized(x.shape, d, count))
    how = r.choice(["add", "add", *(["max"] if not r.gradient else [])])
    return Drawn(f"{{0}}.at[{':, ' * d}{{1}}].{how}({{2}})", x.shape, others)


def _windows(r: Draw, sizes: Shape) -> tuple[Shape, Shape, str, Shape]:
    """Window sizes, strides and padding for the given dimensions, and what they leave of them."""
    taps = tuple(r.randint(1, min(n, 4)) for n in sizes)
    strides, padding = tuple(r.choice([1, 1, 1, 2]) for _ in sizes), r.choice(["SAME", "SAME", "VALID"])
    reach = (n if padding == "SAME" else n - k + 1 for n, k in zip(sizes, taps))
    return taps, strides, padding, tuple(map(ceil_div, reach, strides))


@_op(1.5)
def reduce_window(r: Draw, x: Value) -> Drawn:
    taps, strides, padding, shape = _windows(r, x.shape)
    if (x.exact or not r.gradient) and r.random() < 0.5:
        return Drawn(f"lax.reduce_window({{0}}, -np.inf, lax.max, {taps}, {strides}, '{padding}')", shape, moves=True)
    return Drawn(f"lax.reduce_window({{0}}, 0.0, lax.add, {taps}, {strides}, '{padding}') / {max(taps)}", shape)


@_op(4)
def convolution(r: Draw, x: Value) -> Drawn | None:
    if len(x.shape) < 3:
        return None
    (batch, features), (taps, strides, padding, spatial) = x.shape[:2], _windows(r, x.shape[2:])
    groups = r.choice([1, 1, 1, features, math.gcd(features, 2)])
    outputs = features if groups > 1 or r.random() < 0.5 else r.size()
    kernel = r.other((outputs, features // groups, *taps))
    options = f", feature_group_count={groups}" if groups > 1 else ""
    options += f", rhs_dilation={(2,) * len(taps)}" if padding == "SAME" and r.random() < 0.25 else ""
    code = f"lax.conv_general_dilated({{0}}, {{1}}, {strides}, '{padding}'{options})"
    return Drawn(f"{code} / {math.isqrt(math.prod(kernel.shape[1:]))}", (batch, outputs, *spatial), (kernel,))


@_op(0.7)
def shard_map(r: Draw, x: Value) -> Drawn:
    """Subtracts the mean along one dimension, with an explicit collective."""
    d = r.dimension(x)[0]
    centre = f"lambda b: b - lax.pmean(b.mean({d}, keepdims=True), {{axes[{d}]}})"
    code = f"jax.shard_map({centre}, mesh=mesh, in_specs={{spec}}, out_specs={{spec}})({{0}})"
    return Drawn(code, x.shape, spec=r.spec(x.shape))


def _with_body(r: Draw, x: Value, code: str, *others: Value) -> Drawn | None:
    if r.depth >= 2:
        return None
    outside = len(r.visible)
    r.depth += 1
    body = r.chain(Value(f"v{r.steps - 1}_in", x.shape, exact=False), r.randint(1, 3), keep_shape=True)
    r.depth -= 1
    del r.visible[outside:]
    return Drawn(code, x.shape, others, body=body)


@_op(2)
def scan(r: Draw, x: Value) -> Drawn | None:
    if r.random() < 0.5:
        return _with_body(r, x, "lax.scan(lambda c, _: (jnp.tanh({body}(c)), None), {0}, length=3)[0]")
    stack = r.argument((r.choice([2, 3, 4]), *x.shape))
    result = r.choice(["[0]", "[1].mean(0)"])
    return _with_body(r, x, "lax.scan(lambda c, s: (jnp.tanh({body}(c + s)), c), {0}, {1})" + result, stack)


@_op(1)
def while_loop(r: Draw, x: Value) -> Drawn | None:
    code = "lax.fori_loop(0, {1} + 1, lambda _, c: jnp.tanh({body}(c)), {0})"
    return None if r.gradient else _with_body(r, x, code, r.argument((), 3))


@_op(1)
def cond(r: Draw, x: Value) -> Drawn | None:
    return _with_body(r, x, "lax.cond({1} > 0, {body}, lambda c: -c, {0})", r.argument((), 4))


@_op(1)
def call(r: Draw, x: Value) -> Drawn | None:
    return _with_body(r, x, r.choice(["jax.jit({body})({0})", "jax.checkpoint({body})({0})", "{body}({body}({0}))"]))
