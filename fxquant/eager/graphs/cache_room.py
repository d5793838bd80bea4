"""Appends to a cache's tensor without copying what it holds.

The tensor is a view of the start of a longer one. Whoever holds an earlier view sees only what was there before, so
writing past the end changes nothing for them. That may happen once for each view: a second continuation, as from a
shared prompt, is given memory of its own. So is any tensor that came from elsewhere, such as reordered beams.
"""

import torch

_ROOM = "_fxquant_room"
_LEAST_SPARE = 64
_SPARE_SHARE = 4
"""With a quarter to spare, each position is copied four times on average, however long the cache grows."""


def appended(past: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`torch.cat((past, new), 2)`, in the dtype of `past`."""
    shape, count = past.shape, new.shape[2]
    length = shape[2]
    try:
        whole, known = vars(past)[_ROOM].pop()  # one step, so of two threads only one gets it
        has_room = known == shape and whole.data_ptr() == past.data_ptr() and whole.shape[2] >= length + count
    except (KeyError, IndexError):
        has_room = False
    if not has_room:
        spare = count + _LEAST_SPARE + length // _SPARE_SHARE
        with torch.inference_mode(False):
            whole = past.new_empty((*shape[:2], length + spare, shape[3]))
        whole.narrow(2, 0, length).copy_(past)
        whole.narrow(2, length, spare).zero_()  # a saved cache holds this part too
    whole[:, :, length : length + count] = new
    grown = whole.narrow(2, 0, length + count)
    vars(grown)[_ROOM] = [(whole, grown.shape)]
    return grown
