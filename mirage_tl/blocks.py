"""Working through many rows in bounded memory."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def in_blocks(job: Callable[[Any], Tensor], rows: Any, size: int) -> Tensor:
    """job(rows), for a tensor or a TensorDict, computed `size` rows at a time.

    Each result is copied out at once. Kept for one `torch.cat`, small results pin the heap between
    the large temporaries, and glibc's allocator then grows by a block's worth for every block.
    """
    size = max(1, size)
    first = job(rows[:size])
    if len(rows) <= size:
        return first
    results = first.new_empty(len(rows), *first.shape[1:])
    results[:size] = first
    for start in range(size, len(rows), size):
        results[start : start + size] = job(rows[start : start + size])
    return results
