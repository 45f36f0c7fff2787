"""Finds small edits that win much of the step or of the peak back. It only sketches: the caller predicts them.

    1. An annotation is a suspect if enough time or memory is wasted in the regions around it.
    2. The suspects' likeliest moves are sketched. If none of those promises anything, the search ends there.
    3. The best moves are made wherever the same mistake is, and followed by others that only help together with them.

An edit may not buy time with much memory, as unsharding FSDP's weights would. That is another scheme, not a mistake,
and so is the reverse.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from spmdsim.analysis.names import axes_of
from spmdsim.cost.estimate import Cost
from spmdsim.search.annotations import ARGUMENTS, CONSTRAINT, RESULTS, SITE, Annotations, Choice
from spmdsim.search.moves import Habits, Move
from spmdsim.search.sketch import Price, Sketch, regions_of
from spmdsim.search.sketch.outline import Outline
from spmdsim.sharding.spec import Spec, format_spec, spec_axes

_SHARE_OF_STEP, _SHARE_OF_PEAK = 0.1, 0.15  # What an edit must save,
_MORE_TIME, _MORE_MEMORY = 0.25, 0.15  # and what it may cost in the other.
_LEAST_EXPOSED = 0.3
_A_LITTLE_TIME = 0.05  # While memory is plentiful.
_PROMISING = 0.7  # Of what an edit must save. A sketch can be that far off.
_TRUSTED, _PROMISING_IF_UNUSUAL = 0.75, 2
_GOOD_SHARE = 0.15  # Of the gain so far, for one more move.
_NOTICED = 0.003  # The worth of making a move for one more argument.
_MOST_MOVES, _FOLLOWED, _MOST_ALIKE = 4, 2, 32
_FEWEST_OPS = 300  # A smaller program gets the effort of one this large.
_FIRST_EFFORT, _SECOND_EFFORT, _EFFORT_TO_FOLLOW = 1.2, 4, 1  # Nodes that are sketched, for each op of the program.


class Gain(NamedTuple):
    """Shares of the step and of the peak."""

    time: float
    memory: float

    @property
    def size(self) -> float:
        """1 for a gain that is just enough."""
        return max(self.time / _SHARE_OF_STEP, self.memory / _SHARE_OF_PEAK)

    def is_bearable(self, cost: Cost) -> bool:
        more_time = _MORE_TIME if _is_short(cost) else _A_LITTLE_TIME
        comes_to_fit = 0 < -cost.margin <= self.memory * cost.peak_memory
        return (comes_to_fit or self.time >= -more_time) and self.memory >= -max(_MORE_MEMORY, self.time)

    def worth(self, cost: Cost) -> float:
        """One measure for ranking. Memory counts for little while it is plentiful, and for most if it has run out."""
        return self.time + self.memory * (4 if not cost.fits else 0.3)


class Proposal(NamedTuple):
    """Its `trust` is less than 1 if a move is unusual."""

    moves: tuple[Move, ...]
    choice: Choice
    gain: Gain
    trust: float = 1.0

    @property
    def promise(self) -> float:
        """1 if it is just worth a prediction. A move that the program's own habits do not call for must gain more."""
        return self.gain.size / (_PROMISING if self.trust >= _TRUSTED else _PROMISING_IF_UNUSUAL)

    @property
    def changes(self) -> dict[int, Spec | None]:
        return {index: move.spec for move in self.moves for index in move.annotations}


def _is_short(cost: Cost) -> bool:
    """Of memory."""
    return not cost.fits or cost.is_close_call


class Mender:
    """A sketch cannot see the copies that a collective's layout forces, so `copying` seconds count as collectives'."""

    def __init__(self, annotations: Annotations, cost: Cost, copying: float = 0.0) -> None:
        self._annotations, self._cost, self._copying = annotations, cost, copying
        outline = Outline(annotations, cost)
        regions = regions_of(outline, annotations.of_kind(ARGUMENTS, RESULTS, CONSTRAINT))
        self._sketch = Sketch(outline, regions, annotations.mesh, cost.placement)
        self._sketch.learn(annotations.written)
        self._start = self._sketch.price(annotations.written)
        is_at_ease = annotations.dimensions.trains and not _is_short(cost)
        self._state = {each for each in annotations if is_at_ease and each.kind == ARGUMENTS and each.results}
        self._axes_of_state = {axis for each in self._state for axis in axes_of(each.example)}
        self._nothing = Proposal((), annotations.written, Gain(0, 0))

    def proposals(self) -> list[Proposal]:
        """Those that promise enough, best first."""
        if not any(each.promise >= 1 / 2 for each in self._after(self._nothing, _FIRST_EFFORT, usual=True)):
            return []
        found = self._ranked(self._after(self._nothing, _SECOND_EFFORT))
        followed = [self._followed(self._widened(each)) for each in found[:_FOLLOWED] if each.promise >= 1 / 2]
        promising = (each for each in (*followed, *found) if each.promise >= 1)
        return self._ranked({each.choice: each for each in map(self._trimmed, promising)}.values())

    def gain_after(self, done: Proposal, proposal: Proposal) -> Gain:
        """What is left of a proposal's gain once another is made."""
        choice = done.choice
        for move in proposal.moves:
            choice = move.made(choice)
        return self._gain(self._sketch.price(done.choice), self._sketch.price(choice))

    def rank(self, proposal: Proposal) -> float:
        return proposal.gain.worth(self._cost) * proposal.trust

    def _ranked(self, proposals: Iterable[Proposal]) -> list[Proposal]:
        return sorted(proposals, key=lambda each: -round(self.rank(each), 3))

    def _widened(self, done: Proposal) -> Proposal:
        """A wrong rule gives one spec to arguments of many shapes, as when all of an optimizer's state is replicated.

        Each may take the spec of an argument like it, as a moment does its weight's, or else the most usual one.
        """
        annotations, (first,) = self._annotations, done.moves
        wrong, arguments = annotations[first.annotations[0]], annotations.of_kind(ARGUMENTS)
        now = format_spec(wrong.spec)  # P() is the same for any rank.
        alike: list[int] = []
        models: dict[object, Spec] = {}
        for index, each in ((i, annotations[i]) for i in arguments if i not in first.annotations):
            if format_spec(each.spec) == now:
                alike.append(index)
            else:
                models[each.shape, each.dimensions] = each.spec
        habits = Habits(annotations, done.choice, annotations.mesh)
        for index in alike[:_MOST_ALIKE] if wrong.kind == ARGUMENTS else ():
            each, moves = annotations[index], habits.moves((index,))
            _, usual = max(moves, key=lambda pair: (pair[0], pair[1].spec == first.spec), default=(0, Move((), None)))
            more = self._with(done, Move((index,), models.get((each.shape, each.dimensions), usual.spec or each.spec)))
            if more.gain.is_bearable(self._cost) and self.rank(more) > self.rank(done) + _NOTICED:
                done = more
        return done

    def _followed(self, done: Proposal) -> Proposal:
        """A move that is enough by itself is another mistake's, unless it is to the same annotations."""
        while len(done.moves) < _MOST_MOVES:
            for more in self._ranked(self._after(done, _EFFORT_TO_FOLLOW, usual=True)):
                if more.gain.worth(self._cost) < (1 + _GOOD_SHARE) * done.gain.worth(self._cost):
                    return done
                move, helps = more.moves[-1], more.gain.size > done.gain.size or min(done.gain) < 0
                if helps and (move.annotations[0] in done.changes or self._with(self._nothing, move).gain.size < 1):
                    done = more
                    break
            else:
                break
        return done

    def _trimmed(self, proposal: Proposal) -> Proposal:
        """Without each line of a move that was better as it was."""
        for index in proposal.changes if len(proposal.changes) > 1 and proposal.gain.size >= 1 else ():
            fewer = self._nothing._replace(trust=proposal.trust)
            moves = [Move(tuple(i for i in move.annotations if i != index), move.spec) for move in proposal.moves]
            fewer = self._with(fewer, *(move for move in moves if move.annotations))
            proposal = fewer if fewer.gain.worth(self._cost) > proposal.gain.worth(self._cost) + 1e-3 else proposal
        return proposal

    def _with(self, done: Proposal, *moves: Move) -> Proposal:
        choice = done.choice
        for move in moves:
            choice = move.made(choice)
        return Proposal((*done.moves, *moves), choice, self._gain(self._start, self._sketch.price(choice)), done.trust)

    def _after(self, done: Proposal, effort: float, *, usual: bool = False) -> Iterator[Proposal]:
        """With one more move each, until so much `effort` is spent."""
        end = self._sketch.effort + effort * max(len(self._annotations.dimensions.runs), _FEWEST_OPS)
        for agreement, move in self._moves(done):
            if self._sketch.effort > end or (usual and agreement < 0):
                return
            proposal = self._with(done, move)
            is_a_mistake = proposal.gain.time - done.gain.time > _SHARE_OF_STEP or not self._shards_the_state(move)
            if proposal.gain.is_bearable(self._cost) and is_a_mistake and not self._leaves_work(move):
                trust = max(_trust(agreement), _TRUSTED if self.only_reorders(move) else 0)
                yield proposal._replace(trust=min(done.trust, trust))

    def only_reorders(self, move: Move) -> bool:
        """Another order of a dimension's axes leaves the shape of every shard as it is."""
        old, new = (spec_axes(spec or ()) for spec in (self._annotations[move.annotations[0]].spec, move.spec))
        return [*map(set, old)] == [*map(set, new)]

    def _shards_the_state(self, move: Move) -> bool:
        """Plain data parallelism copies every weight on purpose. That is questioned only once memory is short."""
        wanted = {axis for axes in spec_axes(move.spec or ()) for axis in axes}
        return self._annotations[move.annotations[0]] in self._state and not wanted <= self._axes_of_state

    def _leaves_work(self, move: Move) -> bool:
        """To hand a result back otherwise only passes its collective to the caller, unless an argument is like that."""
        result = self._annotations[move.annotations[0]]
        like = (each for each in self._annotations if each.kind == ARGUMENTS and each.shape == result.shape)
        return result.kind == RESULTS and all(each.spec != move.spec for each in like)

    def _moves(self, done: Proposal) -> list[tuple[float, Move]]:
        """The likeliest first. A new constraint is less likely than a change to what is written."""
        annotations, choice = self._annotations, done.choice
        habits, found = Habits(annotations, choice, annotations.mesh), []
        price = self._sketch.price(choice)
        for family in dict.fromkeys((*annotations.twins(choice), *annotations.alike(choice, range(len(annotations))))):
            stake = self._gain(price, self._sketch.best_case(choice, family, price)).size
            if stake >= (_PROMISING if not done.moves else _GOOD_SHARE):
                handicap = 0.3 if annotations[family[0]].kind == SITE else 0
                found += [(agreement - handicap, stake, move) for agreement, move in habits.moves(family)]
        return [(agreement, move) for agreement, _, move in sorted(found, key=lambda each: each[:2], reverse=True)]

    def _gain(self, old: Price, new: Price) -> Gain:
        seconds = old.computing - new.computing + self._waiting(old) - self._waiting(new)
        return Gain(seconds / (self._cost.step_seconds or 1), (old.memory - new.memory) / (self._cost.peak_memory or 1))

    def _waiting(self, price: Price) -> float:
        """Computation hides the first collectives best, so the last to be added are the most exposed."""
        cost = self._cost
        exposed, sending = cost.exposed_seconds + cost.slowdown_seconds, cost.communication_seconds
        more = price.communicating - self._start.communicating
        if more > 0 or not sending:
            return self._copying + exposed + more * max(exposed / (sending or 1), _LEAST_EXPOSED)
        return (self._copying + exposed) * max(1 + more / sending, 0) ** min(2, sending / (exposed or 1))


def _trust(agreement: float) -> float:
    """XLA does worst, and the sketch is furthest off, where annotations disagree with each other."""
    return min(max(0.65 + 0.3 * agreement, 0.6), 1)
