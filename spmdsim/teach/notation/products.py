"""Which dimensions a product sums over.

Afterwards a line is an einsum: what the result lacks is summed over. For that, a chain that comes back to a dimension
gets a new name for it.

    X[B,D] * Up[D,F] * Down[F,D] -> Y[B,D]        X[B,D] * Up[D,F] * Down[F,D#2] -> Y[B,D#2]
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from spmdsim.errors import InputError
from spmdsim.teach.notation.grammar import EXAMPLE, Line, Product
from spmdsim.teach.notation.terms import DTYPES, Dim, Term


def as_einsum(line: Line) -> list[Term]:
    """The operands and then the result, which is worked out if the line has none."""
    terms, count = _numbers_named(line), len(line.operands)
    carried = list(terms[0].dims)
    for i, product in enumerate(line.products, start=1):
        shared = [dim.name for dim in carried if dim.name in terms[i].names]
        summed = _told(product, shared, terms[i]) if product.over else _implied(shared, terms, i, count)
        later = {name for term in terms[i + 1 :] for name in term.names}
        if line.result and (lost := [name for name in shared if name not in summed and name not in later]):
            raise InputError(f"The product with {terms[i]} keeps {lost[0]}, but nothing after it has {lost[0]}.")
        terms[i + 1 :] = [_renamed(term, {name: f"{name}#{i}" for name in summed}) for term in terms[i + 1 :]]
        carried = [dim for dim in (*carried, *terms[i].dims) if dim.name not in summed]
    local = partial_axes(terms[:count], [dim.name for dim in carried]) if _is_local(line) else ()
    if not line.result:
        return [*terms, _natural(carried, local) if line.products else terms[0]]
    for dim in terms[-1].dims:
        if dim.name not in (each.name for each in carried):
            why = "which is summed over" if "#" in dim.name else "which no operand has. Check its spelling"
            raise InputError(f"The result {terms[-1]} has the dimension {dim.label}, {why}.")
    if _is_local(line) and set(local) != set(terms[-1].unreduced):
        marked = replace(terms[-1], unreduced=local)
        raise InputError(f"A local product gives {marked}, not {terms[-1]}. Write that, or leave out LOCAL.")
    return terms


def partial_axes(operands: Sequence[Term], kept: Collection[str]) -> tuple[str, ...]:
    """The axes along which devices hold terms of a sum, after a product of their own shards."""
    first, *rest = (
        [(None, axis) for axis in term.unreduced]
        + [(dim.name, axis) for dim in term.dims if dim.name not in kept for axis in dim.axes]
        for term in operands
    )
    return tuple(axis for name, axis in first if all((name, axis) in other for other in rest))


def widest(dtypes: Collection[str]) -> str:
    """The element type in which arrays of these types are multiplied."""
    return max(sorted(dtypes), key=lambda name: (DTYPES[name].kind == "c", "f" in name, DTYPES[name].itemsize))


def surprises(operands: Sequence[Term], result: Term) -> Iterator[str]:
    """What is a sound einsum, but more often a slip."""
    names = [name for term in (*operands, result) for name in term.names]
    for i, term in enumerate(operands if len(operands) > 1 else ()):
        for dim in term.dims:
            if names.count(dim.name) == 1:
                yield f"Only {term.name} has {dim.label}, so it is summed over {dim.label} before the product."
        earlier = {name for other in operands[:i] for name in other.names}
        later = {name for other in (*operands[i + 1 :], result) for name in other.names}
        if len(operands) > 2 and i and earlier.intersection(term.names) <= later:
            yield f"The product with {term.name} sums over nothing. If it should, say over what, as in *_J."


def _is_local(line: Line) -> bool:
    if len(line.products) > 1 and any(product.is_local for product in line.products):
        raise InputError("Only a product of two arrays can be LOCAL. Explain the products one at a time.")
    return any(product.is_local for product in line.products)


def _told(product: Product, shared: Sequence[str], right: Term) -> list[str]:
    """The dimensions in the sign's subscript, as in `·_J`, `·_{N,H}` or `·_NH`."""
    by_label = {name.partition("#")[0]: name for name in shared}
    labels = [label for word in product.over for label in ([word] if word in by_label else word)]
    if not set(labels) <= by_label.keys():
        raise InputError(
            f"The product with {right} cannot sum over {','.join(product.over)}: both sides must have that dimension."
        )
    return [by_label[label] for label in labels]


def _implied(shared: Sequence[str], terms: Sequence[Term], i: int, count: int) -> list[str]:
    """What the product with `terms[i]` sums over, where its sign does not say.

    As in an einsum, that is what both sides have and nothing later does. But a matmul in a chain must sum over
    something, even if a later one brings that dimension back.
    """
    operands, later, has_result = terms[:count], terms[i + 1 :], len(terms) > count
    uses = {name: sum(name in term.names for term in later) for name in shared}
    summed = [name for name in shared if not uses[name]]
    returning = []
    if set(terms[i].names) - {name for term in terms[:i] for name in term.names}:  # Otherwise it only scales.
        batch = takewhile(lambda names: len(set(names)) == 1, zip(*(term.names for term in operands)))
        brought_back = {name for term in operands[i + 1 :] for name in term.names} - {names[0] for names in batch}
        returning = [name for name in shared if name in brought_back and uses[name] > has_result]
        if summed:  # Then what the next operand has too is a batch dimension.
            returning = [name for name in returning if name not in operands[i + 1].names]
    summed += returning
    if len(summed) > 1 and (returning or not has_result):
        raise InputError(
            f"The product with {terms[i]} could sum over {' or '.join(name.partition('#')[0] for name in summed)}, or "
            "over several. Say which, as in A[I,J] *_J B[J,K], or *_{J,K} for two."
        )
    return summed


def _natural(dims: Sequence[Dim], unreduced: tuple[str, ...]) -> Term:
    """A result with its operands' axes. Where two dimensions have the same axis, the first keeps it."""
    kept: dict[str, Dim] = {}
    for dim in dims:
        if dim.name not in kept or not kept[dim.name].axes:
            used = {axis for other in kept.values() for axis in other.axes}
            kept[dim.name] = replace(dim, axes=tuple(axis for axis in dim.axes if axis not in used))
    return Term("Out", tuple(kept.values()), unreduced)


def _renamed(term: Term, names: Mapping[str, str]) -> Term:
    return replace(term, dims=tuple(replace(dim, name=names.get(dim.name, dim.name)) for dim in term.dims))


def _numbers_named(line: Line) -> list[Term]:
    """Numbers stand for dimensions by their place. In a product, as for `@` in NumPy, the last meets the first."""
    if not any(dim.size for term in line.terms for dim in term.dims):
        return list(line.terms)
    operands = [
        replace(
            term, dims=tuple(replace(d, name=f"{d.name}#{i}.{j}") if d.size else d for j, d in enumerate(term.dims))
        )
        for i, term in enumerate(line.operands)
    ]
    carried = operands[0].dims
    for i, (product, right) in enumerate(zip(line.products, operands[1:]), start=1):
        fits = carried and 0 < len(right.dims) <= 2 and carried[-1].label == right.dims[0].label
        is_elementwise_too = product.sign in "*," and _labels(carried[-len(right.dims) :]) == _labels(right.dims)
        if not fits or is_elementwise_too:
            raise InputError(
                f"This product needs named dimensions, as in {EXAMPLE}, with their sizes apart, such as I=128,J=512. "
                "Numbers will do for a plain matmul, such as f32[8,16@x] @ f32[16@x,4]."
            )
        operands[i] = _renamed(right, {right.names[0]: carried[-1].name})
        carried = (*carried[:-1], *right.dims[1:])
    if not line.result:
        return operands
    if _labels(carried) != _labels(line.result.dims):
        what = "The product has" if line.products else "A reshard keeps"
        shape = ",".join(_labels(carried))
        raise InputError(f"{what} the shape [{shape}], but {line.result} differs. Name dimensions to move them.")
    dims = tuple(replace(dim, name=source.name) for dim, source in zip(line.result.dims, carried))
    return [*operands, replace(line.result, dims=dims)]


def _labels(dims: Sequence[Dim]) -> list[str]:
    return [dim.label for dim in dims]
