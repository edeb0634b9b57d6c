import pytest
import torch
from published_models import WRITERS, write_photos


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A folder with one small model for each of `WRITERS`."""
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    for kind, write in WRITERS.items():
        write(folder / kind)
    return folder
