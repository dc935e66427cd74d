"""Exact top-k selection by one program, from a row of float32 that may come in several segments.

A value and its position make one int64 rank, so no two are equal and the lower position wins a tie. Ranks from a floor
up are gathered in a pool. The k largest are then found by halving the range of ranks, while the pool is in registers.
A pool that fills up is cut to those k, which raises the floor. So any input is served in bounded space.

The first floor comes from the maxima of HELD groups of values: k of them are at least the k-th largest. On values in a
random order, and for k up to half of HELD, under about 1.7 k pass it, however long the row is. So in a long row each
thread first marks those few, and then comes back for them alone.
"""

import math

import triton
import triton.language as tl

WARPS = 16
_THREADS, _EACH = tl.constexpr(32 * WARPS), tl.constexpr(8)
HELD = tl.constexpr(_THREADS.value * _EACH.value)  # ranks in registers
_MARKS, _AT_ONCE = tl.constexpr(64), tl.constexpr(32)  # values of a thread in a step, and in its registers
_LONG = tl.constexpr(16)  # times k. In a shorter row, to come back for scattered values costs more than it saves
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
def _read(x: tl.tensor, start: tl.tensor, stop: tl.tensor, other: tl.constexpr, EACH: tl.constexpr) -> tl.tuple:
    """As tensors of one element a thread. A thread can then count and place its own without the others."""
    firsts = start + tl.arange(0, _THREADS)
    read: tl.tuple = ()
    for i in tl.static_range(EACH):
        read += (tl.load(x + firsts + i * _THREADS, stop - firsts > i * _THREADS, other),)
    return read


@triton.jit
def _append(pool: tl.tensor, count: tl.tensor, ranks: tl.tuple, floor: tl.tensor) -> tl.tensor:
    """Those that reach the floor. Returns the new count."""
    own = tl.zeros([_THREADS], tl.int32)
    for i in tl.static_range(_EACH):
        own = tl.where(ranks[i] >= floor, own + 1, own)
    place = count + tl.cumsum(own, 0) - own
    for i in tl.static_range(_EACH):
        tl.store(pool + place, ranks[i], ranks[i] >= floor)
        place = tl.where(ranks[i] >= floor, place + 1, place)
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
            ranks = _read(pool, tl.cast(start, tl.int32), count, _NONE, _EACH)
            tl.debug_barrier()
            kept = _append(pool, kept, ranks, floor)
        count = kept
        tl.debug_barrier()
    return count, floor


@triton.jit
def _first_floor(values: tl.tensor, length: tl.tensor, pool: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Needs k <= HELD <= length. A group's values lie far apart, since neighbours tend to be large together."""
    places, maxima = tl.arange(0, HELD), tl.full([HELD], -math.inf, tl.float32)
    for start in tl.range(0, length, HELD, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, tl.load(values + start + places, places < length - start, -math.inf))
    ranks = _rank(maxima, places)
    state = tl.cast(HELD, tl.int32), tl.min(ranks)
    return _raise_floor(ranks, pool, state, k, k + k // 8) >> 32 << 32  # for any position


@triton.jit
def _add(pool: tl.tensor, state: tl.tuple, ranks: tl.tuple, k: tl.tensor) -> tl.tuple:
    count, floor = _append(pool, state[0], ranks, state[1]), state[1]
    if (count > HELD) & (count - k > k):
        count, floor = keep_best(pool, (count, floor), k)
    return count, floor


@triton.jit
def _add_all(
    pool: tl.tensor, state: tl.tuple, values: tl.tensor, first: tl.tensor, length: tl.tensor, k: tl.tensor
) -> tl.tuple:
    ahead = _read(values, length * 0, length, 0.0, _EACH)
    for step in range(0, length, HELD):
        start = tl.cast(step, tl.int32)
        firsts = start + tl.arange(0, _THREADS)
        ranks: tl.tuple = ()
        for i in tl.static_range(_EACH):
            ranks += (tl.where(length - firsts > i * _THREADS, _rank(ahead[i], first + firsts + i * _THREADS), _NONE),)
        ahead = _read(values, start + HELD, length, 0.0, _EACH)
        state = _add(pool, state, ranks, k)
    return state


@triton.jit
def _mark(values: tl.tensor, first: tl.tensor, length: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """A bit for each of a thread's values that may reach the floor. `first` stands for all of their positions."""
    marks = tl.zeros([_THREADS], tl.uint64)
    for step in range(0, length, _AT_ONCE * _THREADS):
        start, bits = tl.cast(step, tl.int32), tl.zeros([_THREADS], tl.uint32)
        read = _read(values, start, length, -math.inf, _AT_ONCE)
        for i in tl.static_range(_AT_ONCE):
            bits = tl.where(_rank(read[i], first) >= floor, bits | tl.cast(1, tl.uint32) << i, bits)
        marks |= bits.to(tl.uint64) << (start // _THREADS).to(tl.uint64)
    return marks


@triton.jit
def _add_marked(
    pool: tl.tensor, state: tl.tuple, values: tl.tensor, first: tl.tensor, length: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Of one step: at most _MARKS values a thread."""
    marks = _mark(values, first, length, state[1])
    while tl.max((marks != 0).to(tl.int32)) > 0:
        ranks: tl.tuple = ()
        for _ in tl.static_range(_EACH):
            lowest = marks & -marks
            bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent; negative for none
            places = bit * _THREADS + tl.arange(0, _THREADS)
            exists = (bit >= 0) & (places < length)
            ranks += (tl.where(exists, _rank(tl.load(values + places, exists), first + places), _NONE),)
            marks ^= lowest
        state = _add(pool, state, ranks, k)
    return state


@triton.jit
def gather(
    pool: tl.tensor, state: tl.tuple, values: tl.tensor, first: tl.tensor, length: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Adds what may be among the k largest of `length` values, whose positions count from `first`."""
    is_sampled = (length > HELD) & (k <= HELD)
    if is_sampled:
        state = state[0], tl.maximum(state[1], _first_floor(values, length, pool, k))
    if is_sampled & (length // _LONG > k):
        for step in range(0, length, _MARKS * _THREADS):
            start = tl.cast(step, tl.int32)
            size = tl.minimum(length - start, _MARKS * _THREADS)
            state = _add_marked(pool, state, values + start, first + start, size, k)
    else:
        state = _add_all(pool, state, values, first, length, k)
    return state
