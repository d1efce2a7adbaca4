"""Decides which transitions `resize` keeps, and which environment gets each of them.

This module works on *positions*, which number the old buffer's transitions from 0, by environment
and then from oldest to newest. A *piece* is a range of positions that lie in one episode.

A buffer recognizes the start of an episode by its step number, which is 0. Only the oldest piece of
an environment may therefore begin in the middle of an episode. Such a piece is called *headless*.
"""

import bisect
import collections
import heapq
import itertools
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]
Plan = list[list["Piece"]]  # the pieces that each environment gets, oldest first

_FEW_PIECES, _SEARCHED_STATES = 64, 20_000


class Piece(NamedTuple):
    start: int  # the position of the first transition
    length: int
    headless: bool
    age: int  # the number of transitions in the old environment that are newer than the episode


def newest_counts(sizes: Integers, total: int) -> Integers:
    """Returns how many transitions each environment has among the newest `total` of them all."""
    low, high = 0, int(sizes.max())
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if np.minimum(sizes, middle).sum() <= total else (low, middle - 1)
        )
    counts = np.minimum(sizes, low)
    counts[np.flatnonzero(sizes > low)[: total - counts.sum()]] += 1
    return counts


def find_pieces(sizes: Integers, counts: Integers, steps: Integers) -> list[Piece]:
    """Divides each environment's newest `counts` transitions into episodes, in order of position.

    `sizes` has the number of transitions in each environment, and `steps` has the step number of
    the transition at each position.
    """
    pieces = []
    for end, count in zip(sizes.cumsum().tolist(), counts.tolist(), strict=True):
        if count:
            first = end - count
            bounds = [
                first,
                *(first + 1 + np.flatnonzero(steps[first + 1 : end] == 0)).tolist(),
                end,
            ]
            pieces += [
                Piece(start, stop - start, bool(steps[start]), end - stop)
                for start, stop in itertools.pairwise(bounds)
            ]
    return pieces


def newest_pieces(pieces: list[Piece], total: int) -> list[Piece]:
    """Returns the newest episodes, with `total` transitions. Only the oldest is shortened."""
    kept = []
    for piece in sorted(pieces, key=lambda x: x.age):
        if (excess := piece.length - total) > 0:
            piece = Piece(piece.start + excess, total, True, piece.age)
        kept += [piece] * (total > 0)
        total -= piece.length
    return kept


def spread(pieces: list[Piece], num_envs: int, capacity_per_env: int) -> Plan | None:
    """Divides `pieces` among environments, or returns None if it finds no way to.

    It first tries to keep the environments' sizes even, and then to leave no gaps. Packing without
    cuts is NP-hard, so it searches exhaustively only if there are few pieces.
    """
    headless = [piece for piece in pieces if piece.headless]
    others = sorted((x for x in pieces if not x.headless), key=lambda x: (-x.length, -x.age))
    for tightly in (False, True):
        packer = _Packer(num_envs, capacity_per_env)
        if not packer.place_with_cuts(headless):
            return None
        if not (too_long := packer.place_whole(others, tightly)):
            return packer.plan()
    if len(pieces) <= _FEW_PIECES and (
        plan := _search(headless + others, num_envs, capacity_per_env)
    ):
        return plan
    if packer.place_with_cuts(too_long):
        return packer.plan()
    # The remaining gaps are in environments that cannot take the rest of a cut episode. Filling one
    # environment after another leaves fewer such gaps.
    packer = _Packer(num_envs, capacity_per_env)
    return packer.plan() if packer.place_with_cuts(pieces) else None


def _search(pieces: list[Piece], num_envs: int, capacity_per_env: int) -> Plan | None:
    """Tries the ways to place `pieces` without cuts. The headless pieces must come first."""
    plan: Plan = [[] for _ in range(num_envs)]
    failed: set[tuple[int, ...]] = set()

    def place(number: int, rooms: list[int]) -> bool:
        state = number, *sorted(rooms)
        if number == len(pieces) or state in failed or len(failed) > _SEARCHED_STATES:
            return number == len(pieces)
        piece = pieces[number]
        # Environments with the same room are interchangeable, so only one of them is tried.
        for room in sorted({x for x in rooms if x >= piece.length}):
            env = rooms.index(room)
            if not (piece.headless and plan[env]):
                plan[env].append(piece)
                if place(number + 1, [*rooms[:env], room - piece.length, *rooms[env + 1 :]]):
                    return True
                plan[env].pop()
        failed.add(state)
        return False

    return (
        _oldest_first(plan) if place(0, [capacity_per_env] * min(num_envs, len(pieces))) else None
    )


def _oldest_first(plan: Plan) -> Plan:
    return [sorted(own, key=lambda x: (not x.headless, -x.age)) for own in plan]


class _Packer:
    """Keeps track of the pieces that each environment has been given, and of its remaining room."""

    def __init__(self, num_envs: int, capacity_per_env: int) -> None:
        self._pieces: Plan = [[] for _ in range(num_envs)]
        self._room = [capacity_per_env] * num_envs

    def plan(self) -> Plan:
        return _oldest_first(self._pieces)

    def place_whole(self, pieces: list[Piece], tightly: bool) -> list[Piece]:
        """Places each piece that fits somewhere without a cut, and returns the other pieces.

        A piece goes to the emptiest environment, or with `tightly` to the fullest that has room.
        """
        envs_by_room: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
        for env, room in enumerate(self._room):
            envs_by_room[room].append(env)
        rooms, too_long = sorted(envs_by_room), []
        for piece in pieces:
            if piece.length > rooms[-1]:
                too_long.append(piece)
                continue
            chosen = bisect.bisect_left(rooms, piece.length) if tightly else -1
            env = envs_by_room[rooms[chosen]].popleft()
            if not envs_by_room[rooms[chosen]]:
                del rooms[chosen]
            self._give(env, piece)
            if not envs_by_room[self._room[env]]:
                bisect.insort(rooms, self._room[env])
            envs_by_room[self._room[env]].append(env)
        return too_long

    def place_with_cuts(self, pieces: list[Piece]) -> bool:
        """Places the pieces in order, cutting them where needed. Returns whether they all fit."""
        # Each heap has `(-room, env)` pairs. Only an environment in `free` gets a headless piece.
        free: list[tuple[int, int]] = []
        used: list[tuple[int, int]] = []
        for env, own in enumerate(self._pieces):
            if self._room[env]:
                heapq.heappush(used if own and own[0].headless else free, (-self._room[env], env))
        for piece in pieces:
            while piece.length:
                if not (heap := free if piece.headless or not used else used):
                    return False
                _, env = heapq.heappop(heap)
                length = min(piece.length, self._room[env])
                self._give(env, piece._replace(length=length))
                if self._room[env]:
                    heapq.heappush(used, (-self._room[env], env))
                piece = Piece(piece.start + length, piece.length - length, True, piece.age)
        return True

    def _give(self, env: int, piece: Piece) -> None:
        self._pieces[env].append(piece)
        self._room[env] -= piece.length
