"""Launch settings for attention, as pure functions of the model's shapes and the GPU.

Nothing that reaches compiled code depends on the batch or the table's width, so serving never recompiles.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...runtime.gpu import Gpu
from ...settings import cdiv, power_of_2_above, power_of_2_below

_WARP_ACCUMULATOR = 32 * 128  # floats: half of a warp's registers


class Shape(NamedTuple):
    group: int  # query heads a KV head
    key_width: int  # channels as the kernel pads them
    value_width: int
    itemsize: int  # of the queries
    token_bytes: int  # of one token's K and V in one head, padded
    one_query: bool
    window: int | None
    copied: bool  # the caches go to shared memory as they are: aligned, and not float8
    even_parts: bool  # K and V are cut into parts of one width
    tree: bool  # there is a tree mask
    gathered: bool  # MLA's latent is listed token by token, or is float8
    widened_bytes: int  # of a token's float8 latent, which both products read from a buffer of its own


@dataclass(frozen=True)
class Settings:
    rows: int  # queries in a program
    keys: int  # in a KV tile
    stages: int
    warps: int
    per_sm: int  # programs that an SM should hold at once
    by_shares: bool  # which of the two schedules
    seq_cost: int = 0  # steps that starting and ending a sequence count for in a share
    peeled: bool = False  # steps that need no mask have a loop of their own
    registers: int | None = None  # the most for a thread

    def smaller(self) -> "Settings | None":
        """The next best, should the compiler want more shared memory than `choose` reckoned."""
        if self.stages > 2:
            return replace(self, stages=self.stages - 1)
        if self.keys > 16 and self.keys >= self.rows:
            return replace(self, keys=self.keys // 2)
        if self.rows > 16:
            return replace(self, rows=self.rows // 2, warps=4)
        return replace(self, stages=1) if self.stages > 1 else None


def choose(shape: Shape, gpu: Gpu, batch_invariant: bool) -> Settings:
    settings = (_for_decode if shape.one_query else _for_prefill)(shape, gpu, batch_invariant)
    while _shared_bytes(shape, settings, gpu) > gpu.shared_bytes and (smaller := settings.smaller()):
        settings = smaller
    return settings


def _most_rows(shape: Shape) -> int:
    """The accumulator must leave half of the registers. float32 has no tensor cores to feed, and unrolls its tiles."""
    if shape.itemsize == 4:
        return 32 if max(shape.key_width, shape.value_width) <= 128 else 16
    if shape.gathered:  # beside wgmma's tiles, its addresses and scales would spill
        return 32
    if not shape.copied and not shape.even_parts:
        # From 64 rows Hopper uses wgmma. Operands that pass through registers then share one buffer, and where their
        # widths differ, the ptxas of Triton 3.6 leaves the second one's descriptor uninitialised.
        return 32
    return min(power_of_2_below(32768 // shape.value_width), power_of_2_below(40960 // shape.key_width), 128)


def _for_decode(shape: Shape, gpu: Gpu, batch_invariant: bool) -> Settings:
    rows = min(max(power_of_2_above(shape.group), 16), _most_rows(shape), 64)
    # Two programs an SM, so that one streams while the other changes sequence; KV tiles of 32 KiB, two in flight.
    keys, warps, per_sm = min(max(power_of_2_below(32768 // shape.token_bytes), 16), 128), 4, 2
    if shape.itemsize == 4:
        keys = min(keys, 32)
    elif shape.value_width > 256 and gpu.shared_bytes > 192 << 10:
        # So wide a head would get steps too short to occupy the warps. One program takes the whole SM instead.
        keys, warps, per_sm = 64, 8, 1
    rows = min(rows, max(power_of_2_below(warps * _WARP_ACCUMULATOR // shape.value_width), 16))
    if gpu.tensor_columns and shape.value_width > 128:
        # From 64 rows the accumulator would take all of the SM's tensor memory, and spill on its way through registers.
        rows = min(rows, 32)
    if shape.window is not None and shape.window <= 256:
        # Too short to repay a prefix sum and a join. Short steps keep more programs resident.
        return Settings(rows, min(keys, 32), 3, warps, per_sm, by_shares=False)
    # With many rows and no second program to cover for it, an SM loses about two steps' time between sequences.
    seq_cost = 2 if per_sm == 1 and rows > 16 else 0
    return Settings(rows, keys, 3, warps, per_sm, by_shares=not batch_invariant, seq_cost=seq_cost)


def _for_prefill(shape: Shape, gpu: Gpu, batch_invariant: bool) -> Settings:
    rows = _most_rows(shape)
    if shape.itemsize == 4:
        return Settings(rows, rows, 2, 4, per_sm=2, by_shares=False)
    warps = 8 if rows >= 64 or rows * shape.value_width > 4 * _WARP_ACCUMULATOR else 4
    if shape.gathered:  # its steps are long, so their masks cost little
        return Settings(rows, 64, 3, 8 if gpu.shared_bytes > 192 << 10 else warps, per_sm=1, by_shares=False)
    # Invariance needs one loop: two could be compiled to round differently, and which a key meets depends on its rows.
    settings = Settings(rows, 64, 3, warps, per_sm=1, by_shares=False, peeled=not batch_invariant)
    if gpu.capability == 90 and shape.copied and max(shape.key_width, shape.value_width) <= 128 and not shape.tree:
        # No operand but the weights passes through registers, so two programs fit an SM, with a few spills. One's
        # products then run during the other's softmax. A tree mask's bits would make the spills many.
        if batch_invariant:  # it never splits, so a program may be alone on its SM, where it needs the third stage
            return replace(settings, rows=64, warps=4, per_sm=2)
        return replace(settings, stages=2, per_sm=2, registers=128)
    return settings


def _shared_bytes(shape: Shape, settings: Settings, gpu: Gpu) -> int:
    """Hopper's wide products read K and V from shared memory, so it keeps a stage that older ones free."""
    in_place = gpu.capability >= 90 and settings.rows >= 64
    buffers = max(settings.stages - (0 if in_place else 1), 1)
    tiles = settings.keys * (buffers * shape.token_bytes + shape.widened_bytes)
    return tiles + settings.rows * shape.key_width * shape.itemsize


def share_count(units: int, batch: int, settings: Settings, gpu: Gpu) -> int:
    """Shares of the line of steps for each of `units` KV heads or bands of one: as many as are resident at once."""
    resident = max(settings.per_sm * gpu.sms // units, 2)
    # With a count that divides the batch, or that the batch divides, equal sequences are cut at their ends, and no
    # program starts two. That is worth up to a tenth of the programs: fewer still saturate memory.
    batch = max(batch, 1)
    even = resident // batch * batch if batch <= resident else cdiv(batch, cdiv(batch, resident))
    return even if even >= max(0.9 * resident, 2) else resident


def split_count(programs: int, settings: Settings, gpu: Gpu) -> int:
    """The most pieces of a tile's keys, where the tiles alone would be `programs`: as many as fill the GPU."""
    return max(settings.per_sm * gpu.sms // max(programs, 1), 1)
