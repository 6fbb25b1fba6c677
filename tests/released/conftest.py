from functools import cache

import pytest

from support.released import FORMATS, Released


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def format_folder(request):
    return request.param


@pytest.fixture(scope="session")
def unpack_once(tmp_path_factory):
    return cache(lambda format_folder: Released.unpack(format_folder, tmp_path_factory.mktemp(format_folder.name)))


@pytest.fixture
def project(format_folder, unpack_once, monkeypatch):
    """The release's project, as the working folder. Tests share it, so they leave what is stored as it is."""
    shared = unpack_once(format_folder)
    monkeypatch.chdir(shared.folder)
    return shared


@pytest.fixture
def own_project(format_folder, tmp_path, monkeypatch):
    """A copy of the release's project that the test may change, as the working folder."""
    copy = Released.unpack(format_folder, tmp_path / "project")
    copy.point_configs_here()
    monkeypatch.chdir(copy.folder)
    return copy
