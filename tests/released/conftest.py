import pytest

from support.released import FORMATS, Released


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def released(request):
    return request.param


@pytest.fixture
def made(released, tmp_path, monkeypatch):
    """A copy of the release's project, as the working folder."""
    project = Released.unpack(released, tmp_path / "project")
    monkeypatch.chdir(project.folder)
    return project
