import pytest
from torch.utils.data import DataLoader, IterableDataset

import fxquant
from tests.support.nets import conv, image


class Stream(IterableDataset):
    def __iter__(self):
        return iter(image(batch=6))


@pytest.mark.parametrize(
    ("batches", "shown"),
    [([image()] * 3, "3/3"), (DataLoader(image(batch=6), 2), "3/3"), (DataLoader(Stream(), 2), "3batch")],
)
def test_the_progress_bar_has_a_total_where_the_batches_have_a_length(batches, shown, capsys):
    fxquant.quantize(conv().eval(), batches)
    assert shown in capsys.readouterr().err
