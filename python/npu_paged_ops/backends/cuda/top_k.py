"""Exact top-k selection by one program, from a row of float32 that may come in several segments.

A value and its position make one int64 rank, so no two are equal and the lower position wins a tie. Ranks from a floor
up are gathered in a pool. The k largest are then found by halving the range of ranks, while the pool is in registers.
A pool that fills up is cut to those k, which raises the floor. So any input is served in bounded space.

The first floor comes from the maxima of HELD groups of values: k of them are at least the k-th largest. On values in a
random order, about 1.5 k pass it, however long the row is.
"""

import math

import triton
import triton.language as tl

WARPS = 16
_THREADS, _EACH = tl.constexpr(32 * WARPS), tl.constexpr(8)
HELD = tl.constexpr(_THREADS.value * _EACH.value)  # ranks in registers, and values in a step
_NONE, _HIGHEST = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)  # every rank is above the first
_LAST = tl.constexpr(2**31 - 1)


def pool_size(k: int, length: int) -> int:
    """For a row of at most `length` values."""
    return min(max(2 * k, HELD.value) + HELD.value, length)


@triton.jit
def empty_pool() -> tl.tuple:
    """A pool's state: its count, and its floor."""
    return tl.cast(0, tl.int32), tl.cast(_NONE + 1, tl.int64)


@triton.jit
def _rank(x: tl.tensor, position: tl.tensor) -> tl.tensor:
    """-0.0 ranks below 0.0, so a row must not hold it."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & _LAST)).to(tl.int64) << 32 | (position ^ _LAST).to(tl.uint32).to(tl.int64)


@triton.jit
def position_of(rank: tl.tensor) -> tl.tensor:
    return rank.to(tl.int32) ^ _LAST


@triton.jit
def _read(x: tl.tensor, start: tl.tensor, stop: tl.tensor, other: tl.constexpr) -> tl.tuple:
    """A step, as tensors of one element a thread. A thread can then count and place its own without the others."""
    firsts = start + tl.arange(0, _THREADS)
    step: tl.tuple = ()
    for i in tl.static_range(_EACH):
        step += (tl.load(x + firsts + i * _THREADS, stop - firsts > i * _THREADS, other),)
    return step


@triton.jit
def _append(pool: tl.tensor, count: tl.tensor, ranks: tl.tuple, left: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Those of a step that reach the floor. `left` exist from each thread's first on. Returns the new count."""
    own = tl.zeros([_THREADS], tl.int32)
    taken: tl.tuple = ()
    for i in tl.static_range(_EACH):
        taken += ((ranks[i] >= floor) & (left > i * _THREADS),)
        own = tl.where(taken[i], own + 1, own)
    place = count + tl.cumsum(own, 0) - own
    for i in tl.static_range(_EACH):
        tl.store(pool + place, ranks[i], taken[i])
        place = tl.where(taken[i], place + 1, place)
    return count + tl.sum(own)


@triton.jit
def _raise_floor(held: tl.tensor, pool: tl.tensor, state: tl.tuple, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """One that least..most ranks reach. The first HELD of them are `held`, and any others are in the pool."""
    count, low = state
    above, high = count, tl.where(count > HELD, _HIGHEST, tl.max(held))
    while (above > most) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, with no overflow
        counts = (held >= middle).to(tl.int32)
        for start in range(HELD, count, HELD):
            places = start + tl.arange(0, HELD)
            counts += (tl.load(pool + places, places < count, _NONE) >= middle).to(tl.int32)
        reached = tl.sum(counts)
        above, low = tl.where(reached >= least, reached, above), tl.where(reached >= least, middle, low)
        high = tl.where(reached >= least, high, middle - 1)
    return low


@triton.jit
def keep_best(pool: tl.tensor, state: tl.tuple, k: tl.tensor) -> tl.tuple:
    """Cuts the pool to its k largest, in place."""
    count, floor = state
    tl.debug_barrier()
    if count > k:
        places = tl.arange(0, HELD)
        floor = _raise_floor(tl.load(pool + places, places < count, _NONE), pool, state, k, k)
        kept = count * 0
        for start in range(0, count, HELD):
            ranks = _read(pool, tl.cast(start, tl.int32), count, _NONE)
            tl.debug_barrier()
            kept = _append(pool, kept, ranks, count - start - tl.arange(0, _THREADS), floor)
        count = kept
        tl.debug_barrier()
    return count, floor


@triton.jit
def _first_floor(values: tl.tensor, length: tl.tensor, pool: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Needs k <= HELD <= length. A group's values lie far apart, since neighbours tend to be large together."""
    places, maxima = tl.arange(0, HELD), tl.full([HELD], -math.inf, tl.float32)
    for start in tl.range(0, length, HELD, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, tl.load(values + start + places, places < length - start, -math.inf))
    state = tl.cast(HELD, tl.int32), empty_pool()[1]
    return _raise_floor(_rank(maxima, places), pool, state, k, k + k // 8) >> 32 << 32  # for any position


@triton.jit
def gather(
    pool: tl.tensor, state: tl.tuple, values: tl.tensor, first: tl.tensor, length: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Adds what may be among the k largest of `length` values, whose positions count from `first`."""
    count, floor = state
    if (length > HELD) & (k <= HELD):
        floor = tl.maximum(floor, _first_floor(values, length, pool, k))
    ahead = _read(values, count * 0, length, 0.0)
    for step in range(0, length, HELD):
        start = tl.cast(step, tl.int32)
        firsts = start + tl.arange(0, _THREADS)
        ranks: tl.tuple = ()
        for i in tl.static_range(_EACH):
            ranks += (_rank(ahead[i], first + firsts + i * _THREADS),)
        ahead = _read(values, start + HELD, length, 0.0)
        count = _append(pool, count, ranks, length - firsts, floor)
        if (count > HELD) & (count - k > k):
            count, floor = keep_best(pool, (count, floor), k)
    return count, floor
