"""The reuse of shared memory."""

import gc

from mpnb._os import segments


def test_a_segment_that_dies_in_a_cycle_can_be_reused():
    cycle = [segments.store_bytes(bytes(4 << 20))]
    address = cycle[0].address()
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert segments.store_bytes(bytes(4 << 20)).address() == address
