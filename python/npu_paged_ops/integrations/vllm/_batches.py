"""What the host knows of a step's sequences."""

from torch import Tensor


def one_query_each(host_offsets: Tensor) -> bool:
    """Then row b is sequence b's query. The empty sequences that pad a graph's batch may follow."""
    offsets = host_offsets.numpy()
    tokens = offsets[-1]
    return bool(tokens < len(offsets) and (offsets[1 : tokens + 1] - offsets[:tokens] == 1).all())
