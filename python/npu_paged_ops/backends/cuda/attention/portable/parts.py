"""A head's channels, cut into parts whose widths are powers of two, so that 576 costs 512 + 64 and not 1024."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from ...settings import power_of_2_above, power_of_2_below


@dataclass(frozen=True)
class Part:
    start: int
    width: int  # a power of two
    stop: int  # the head's size, which the part may pass
    step: int = 1  # between its channels


@dataclass(frozen=True)
class Parts:
    each: tuple[Part, ...]
    count: int
    width: int


@functools.cache
def parts_of(size: int, least: int = 16) -> Parts:
    """At most two, each of at least the `least` channels that a tensor core needs."""
    first = max(power_of_2_below(size), least)
    second = max(power_of_2_above(size - first), least) if size > first else 0
    widths = (2 * first, 0) if second == first else (first if size else 0, second)
    each = tuple(Part(start, width, size) for start, width in zip((0, first), widths, strict=True) if width)
    return Parts(each, len(each), sum(widths))


def paired_parts(size: int, least: int = 16) -> Parts:
    """Each part's even channels, and then its odd ones. Only 16-bit values can be transposed on their way to a tensor
    core, so float8 travels in pairs; byte by byte, a step would take twice the instructions."""
    whole = parts_of(size, 2 * least)
    each = tuple(Part(x.start + odd, x.width // 2, size, 2) for x in whole.each for odd in (0, 1))
    return Parts(each, len(each), whole.width)


def narrow_parts(size: int, itemsize: int, group: int) -> Parts:
    """Parts of up to 128 bytes, each within one `group` of channels, if the sizes allow.

    A thread then loads from few tokens, the same ones in each part, and so needs few addresses and scales.
    """
    width = min(group & -group, 128 // itemsize)
    if width < 64:
        return parts_of(size)
    return Parts(tuple(Part(start, width, size) for start in range(0, size, width)), size // width, size)


@triton.jit
def part_channels(rows: tl.tensor, live: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    """Pointers to a part's channels in each of `rows`, and which of them exist."""
    channels = PART.start + PART.step * tl.arange(0, PART.width)[None, :]
    mask = live[:, None]
    if PART.start + PART.step * (PART.width - 1) >= PART.stop:
        mask = mask & (channels < PART.stop)
    return rows[:, None] + channels, mask


@triton.jit
def load_parts(rows: tl.tensor, live: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS.count):
        pointers, mask = part_channels(rows, live, PARTS.each[i])
        parts += (tl.load(pointers, mask, 0.0),)
    return parts


@triton.jit
def load_pairs(rows: tl.tensor, live: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """`load_parts` for `paired_parts` of float8, as float16."""
    parts: tl.tuple = ()
    for i in tl.static_range(0, PARTS.count, 2):
        pairs = PARTS.each[i].start // 2 + tl.arange(0, PARTS.each[i].width)[None, :]
        mask = live[:, None]
        if PARTS.each[i].start + 2 * PARTS.each[i].width > PARTS.each[i].stop:
            mask = mask & (pairs < PARTS.each[i].stop // 2)
        x = tl.load(rows.to(tl.pointer_type(tl.float16))[:, None] + pairs, mask, 0.0)
        parts += (_widened_byte(x, "even"), _widened_byte(x, "odd"))
    return parts


@triton.jit
def _widened_byte(pairs: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """PTX: one shuffle of two pairs serves both halves."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 x; .reg .b16 even, odd; prmt.b32 x, $1, 0, 0x3120; mov.b32 {even, odd}, x;"
        "cvt.rn.f16x2.e4m3x2 $0, " + WHICH + "; }", "=r,r", [pairs], tl.float16, is_pure=True, pack=2,
    )  # fmt: skip
