import pytest

import objdet
from objdet.checkpoints.origins import ORIGINS


@pytest.mark.parametrize("entry", objdet.list_models(), ids=lambda entry: entry.name)
def test_each_zoo_entry_has_an_origin_that_can_read_it(entry):
    assert entry.origin in ORIGINS
    assert entry.spec or ORIGINS[entry.origin].library
