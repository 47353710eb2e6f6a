import weakref

import torch
from hypothesis import given
from hypothesis import strategies as st

from mirage_tl.blocks import in_blocks


@given(st.integers(0, 30), st.integers(0, 9))
def test_blocks_give_the_whole_result_and_are_not_kept(count, size):
    rows, results = torch.randn(count, 3), []

    def job(block):
        assert len(block) <= max(1, size)
        assert all(earlier() is None for earlier in results[1:])
        results.append(weakref.ref(result := block.argsort(1)))
        return result

    assert torch.equal(in_blocks(job, rows, size), rows.argsort(1))
