import pytest

import fxquant.ops  # noqa: F401
from fxquant.graph.registry import registered_ops
from tests.support.conformance import check_op
from tests.support.strict import no_fallback  # noqa: F401


@pytest.mark.parametrize("op", registered_ops(), ids=lambda op: type(op).__name__)
def test_samples(op, tmp_path):
    check_op(op, tmp_path)
