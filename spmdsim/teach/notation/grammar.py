"""From plain text to terms, by recursive descent. Subscripts stay as they were written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from spmdsim.errors import InputError
from spmdsim.teach.notation import spelling
from spmdsim.teach.notation.terms import Dim, Term, element_type

EXAMPLE = "A[I@x,J@y] * B[J@y,K] -> C[I@x,K]"
MAX_LENGTH, MAX_OPERANDS = 2000, 8

_NAME = r"[A-Za-z](?:_\{[\w ,]+\}|[A-Za-z0-9_'])*"
_AXIS = r"(?:[\w.]|-(?!>))+"
_SUBSCRIPT = r"_\{([^{}]*)\}|_(\w+)"
_KINDS = {
    "all[ _-]?gather": "all_gather",
    "reduce[ _-]?scatter|psum_scatter": "reduce_scatter",
    "all[ _-]?reduce|psum": "all_reduce",
    "all[ _-]?(?:to|2)[ _-]?all": "all_to_all",
}
# A number before a step of an algorithm, and words in brackets after it, unless they may bear on its meaning.
_NUMBERING = re.compile(r"^\d+[.)] (?=\D)")
_TELLING = r"reduced|(?<!not )sharded|split|float|\d|(?:over|along|across) \w{1,3}\b"
_REMARK = re.compile(rf"(?<=[\]}})]) \*?\(\*?(?![^()]*(?:{_TELLING}))[a-z]+ [^()]*\)\*?$")


class Move(NamedTuple):
    """A collective by its name. The subscript has mesh axes, and then perhaps the dimension that they move to."""

    kind: str
    subscript: tuple[str, ...]


class Product(NamedTuple):
    """The sign between two operands, and its subscript: the dimensions that it sums over, or LOCAL."""

    sign: str
    over: tuple[str, ...]
    is_local: bool


@dataclass(frozen=True)
class Line:
    operands: tuple[Term, ...]
    products: tuple[Product, ...]
    result: Term | None
    move: Move | None
    notes: tuple[str, ...] = ()

    @property
    def terms(self) -> tuple[Term, ...]:
        return (*self.operands, self.result) if self.result else self.operands


def parse(text: str) -> Line:
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise InputError(f"The notation is one line of at most {MAX_LENGTH} characters, such as {EXAMPLE}")
    return _Parser(_NUMBERING.sub("", spelling.plain(text))).line()


def _words(subscript: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"->|[\s,]", subscript)))


class _Parser:
    """One method for each line of the grammar."""

    def __init__(self, text: str) -> None:
        self.notes: list[str] = []
        if remark := _REMARK.search(text):
            self.notes.append(f"The remark {remark[0].replace('*', '').strip()} is left out.")
            text = text[: remark.start()]
        self.text, self.at = text.rstrip(".,;"), 0

    def line(self) -> Line:
        """(term "=")? (move | product) (("->" | "=") term)?"""
        result = None
        if re.match(r"[^[=]*\[[^[=]*=", self.text):
            result = self.term("C")
            self.expect("=", "'=' after the result")
        move = self.move()
        operands, products = ([self.argument()], []) if move else self.product()
        if not result and self.take("->|="):
            result = self.term("C" if products else operands[0].name)
        self.expect("$", "nothing after the result" if result else "'->' and the result, or '*' and another operand")
        return Line(tuple(operands), tuple(products), result, move, tuple(dict.fromkeys(self.notes)))

    def move(self) -> Move | None:
        """kind subscript? ("->" name)? ":"?, where a page that was copied may have lost the underscore"""
        for pattern, kind in _KINDS.items():
            if found := self.take(rf"(?i:{pattern})(?:{_SUBSCRIPT}|((?:[A-Z]|, ?(?=[A-Z])|->)*)(?![a-z]))"):
                onto = self.take(r"-> ?(\w+)")
                self.take(":")
                return Move(kind, _words(found[found.lastindex or 0]) + (onto.groups() if onto else ()))
        return None

    def argument(self) -> Term:
        """term | "(" term ")" """
        is_bracketed = self.take(r"\(")
        term = self.term("A")
        if is_bracketed:
            self.expect(r"\)", "')' after one array")
        return term

    def product(self) -> tuple[list[Term], list[Product]]:
        """term (sign subscript? term)*"""
        operands, products = [self.term("A")], []
        while sign := self.take(r"[*·@,]|x(?= )"):
            found = self.take(rf"{_SUBSCRIPT}|(\w+(?:, ?\w+)*) (?=[A-Za-z])")
            over = _words(found[found.lastindex or 0]) if found else ()
            is_local = "".join(over).upper() == "LOCAL"
            products.append(Product(sign[0], () if is_local else over, is_local))
            operands.append(self.term("B"))
        if len(operands) > MAX_OPERANDS:
            self.fail(f"at most {MAX_OPERANDS} operands")
        return operands, products

    def term(self, unnamed: str) -> Term:
        """(name ":")? (name | type)? "[" dim, ... "]" marks?, perhaps inside JAX's ShapedArray(...)"""
        is_wrapped = self.take(r"ShapedArray\(")
        called, found = self.take(rf"({_NAME}) ?:"), self.take(_NAME)
        word = re.sub("[{} ]", "", found[0]) if found else ""
        if re.match(rf"(?i:{'|'.join(_KINDS)})", word):
            self.fail("an array. A collective takes a line of its own, as in AllGather_X(A[I_X, J])")
        if word and self.text.startswith("(", self.at):
            self.fail(f"an array. {word} is not one of AllGather, ReduceScatter, AllReduce and AllToAll")
        dtype = element_type(word, required=bool(called and word))
        self.expect(r"\[", f"'[' and the dimensions of {word}" if word else "an array, such as A[I@x,J]")
        inside = self.text[self.at :].partition("]")[0]
        if ", " in inside and re.search(r"\b\d{1,3},\d{3}\b", inside):
            self.fail("sizes without a comma for thousands, or a space after every comma")
        dims: list[Dim] = []
        while not self.take(r"\]"):
            if dims:
                self.expect(",", "',' or ']'")
            if self.take(r"\.\.\.(?= ?\])"):
                self.notes.append("The dimensions that ... stands for are left out.")
            else:
                dims.append(self.dim())
        name = re.sub("[{} ]", "", called[1]) if called else word or unnamed
        term = Term(name, tuple(dims), self.marks(), dtype)
        if is_wrapped:
            self.expect(r"(, weak_type=True)?\)", "')'")
        return term

    def dim(self) -> Dim:
        """(name | size) subscript? ("@" axes)?"""
        name = self.expect(rf"{_NAME}|[1-9][0-9]{{0,14}}(?:{_SUBSCRIPT})?", "a dimension's name or size")[0]
        return Dim(name, self.axes() if self.take("@") else ())

    def marks(self) -> tuple[str, ...]:
        """The unreduced axes in "{" "U" axes, ... "}". JAX's R, for reduced, means copies, as no mark does."""
        unreduced: list[str] = []
        while self.take(r"\{"):
            while True:
                if self.text.startswith("V:", self.at):
                    self.fail("a whole array. {V:...} marks one device's own value, inside a shard_map")
                mark = self.expect("U[:_.]?|R:", "unreduced axes, written {U:x}, {U:(x,y)} or {U_XY}")[0]
                braced = self.take(r"\{([^{}]+)\}")
                axes = _words(braced[1]) if braced else self.axes()
                unreduced += axes if mark != "R:" else ()
                if not self.take(", ?(?=U|R:)"):
                    break
            self.expect(r"\}", "'}'; several unreduced axes are written {U:(x,y)}")
        return tuple(unreduced)

    def axes(self) -> tuple[str, ...]:
        """name | "(" name, ... ")" """
        if not self.take(r"\("):
            return (self.expect(_AXIS, "a mesh axis")[0],)
        axes = [self.expect(_AXIS, "a mesh axis")[0]]
        while self.take(","):
            axes.append(self.expect(_AXIS, "a mesh axis")[0])
        self.expect(r"\)", "',' or ')'")
        return tuple(axes)

    def take(self, pattern: str) -> re.Match[str] | None:
        self.at += self.text.startswith(" ", self.at)
        found = re.compile(pattern).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def expect(self, pattern: str, wanted: str) -> re.Match[str]:
        return self.take(pattern) or self.fail(wanted)

    def fail(self, wanted: str) -> NoReturn:
        raise InputError(
            f"Cannot read the notation: expected {wanted}.\n  {self.text}\n  {'^':>{self.at + 1}}\n"
            f"An example: {EXAMPLE}"
        )
