"""Launch settings for the elementwise kernels, as pure functions of shapes and the GPU."""

from .runtime.gpu import Gpu

TILE_BYTES = 4096  # of an elementwise program: two 16-byte accesses for each of 128 threads


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_of_2_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def row_tile(size: int, itemsize: int, tile_bytes: int = TILE_BYTES) -> tuple[int, int]:
    """Rows and channels that an elementwise program takes at once."""
    width = min(power_of_2_above(size), 1024)
    return min(max(tile_bytes // (width * itemsize), 1), 128), width


def takes_half_tiles(total_bytes: int, gpu: Gpu) -> bool:
    """For RoPE. Half tiles end sooner, as long as all are resident at once."""
    return total_bytes <= 8 * gpu.sms * TILE_BYTES // 2


def load_chunk(rows: int, tile_rows: int, scan_steps: int, gpu: Gpu) -> int:
    """Rows for one program of a load. Each scans the lengths first, so it takes a tile for each step of that."""
    return tile_rows * max(min(cdiv(rows, 16 * gpu.sms * tile_rows), scan_steps), 1)
