"""Which tokens, heads and channels a tile's rows and columns stand for."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import at2, split_rows
from .tiles import Tile


@gluon.constexpr_function
def _mirrors(size: int, box: int, float8_stages: int) -> bool:
    return box > 1 and size in ((80,) if float8_stages else (72, 88))


@gluon.jit
def column_start(channel: gl.tensor, WIDTH: gl.constexpr, SIZE: gl.constexpr, tile: Tile, C: gl.constexpr) -> gl.tensor:
    """Where the WIDTH channels that stand for those from `channel` begin, in a head of SIZE.

    TMA is slow to pad a box, so a head's last box ends where the head does, and repeats some channels. It is as slow
    to start one in the middle of a 32-byte sector, where every other head of 80, 144 or 176 bytes starts. Those heads
    count from their ends, so that only their narrow tails start there.
    """
    if C.box > 1 and SIZE > WIDTH and SIZE % WIDTH != 0:
        channel = gl.where(channel > SIZE - WIDTH, SIZE - WIDTH, channel)
    if _mirrors(SIZE, C.box, C.float8_stages):
        channel = gl.where(tile.kv_head % 2 == 0, channel // 8, (SIZE - WIDTH - channel) // 8) * 8  # visibly aligned
    return channel


@gluon.jit
def is_new(channels: gl.tensor, column: gl.tensor, SIZE: gl.constexpr, tile: Tile, C: gl.constexpr) -> gl.tensor:
    """Which of the channels from a `column_start` are in the head, and repeat none of an earlier column's."""
    if _mirrors(SIZE, C.box, C.float8_stages):
        channels = gl.where(tile.kv_head % 2 == 0, channels, SIZE - 1 - channels)
    return gl.max_constancy((channels >= column) & (channels < SIZE), [1, 8])


@gluon.jit
def regrouped(x: gl.tensor, RUNS: gl.constexpr) -> gl.tensor:
    """Deals out each 16 channels, in pairs, from RUNS runs. With 4 and then with 2, that changes nothing.

    An accumulator's lane holds every fourth pair. If V's channels were dealt out, those are runs of 8 bytes.
    """
    return x.reshape([x.shape[0], x.shape[1] // 16, RUNS, 8 // RUNS, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)


@gluon.jit
def first_value_channel(tile: Tile, C: gl.constexpr) -> gl.tensor:
    return tile.value_pass * C.value_width if C.passes > 1 else 0


@gluon.jit
def tile_rows(tile: Tile, rows: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The token within the sequence and the head of each of a tile's `rows`, and whether it exists."""
    token, member = split_rows(tile.row + rows, C.group)
    return token, tile.kv_head * C.group + member, token < tile.q_len


@gluon.jit
def row_pointers(x: gl.tensor, strides: gl.tuple, tile: Tile, rows: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """[rows, 1] pointers into the queries or the output, and which of those rows exist."""
    token, head, exists = tile_rows(tile, rows, C)
    return at2(x, strides, tile.q_start + token, head)[:, None], exists[:, None]
