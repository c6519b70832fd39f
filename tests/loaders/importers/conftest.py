import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "frames.csv"
