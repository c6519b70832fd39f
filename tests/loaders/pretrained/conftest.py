import gc

import pytest


@pytest.fixture(autouse=True)
def _short_collections():
    """Each use of a model ends with a collection, which would walk through all of transformers."""
    gc.freeze()
    yield
    gc.unfreeze()
