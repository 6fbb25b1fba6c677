import stat

import pytest

from txnflow.errors import ConfigError
from txnflow.store.home import Home


@pytest.mark.parametrize(
    ("entries", "before", "after"),
    [
        (None, None, 0o700),
        ([], 0o755, 0o700),
        (["runs", "store", "mlflow"], 0o775, 0o700),  # as an earlier release left it
        (["runs", "store"], 0o2770, 0o2770),
        (["runs", "their-notebooks"], 0o755, 0o755),
    ],
)
def test_a_home_is_private_unless_it_is_shared_on_purpose(tmp_path, entries, before, after):
    folder = tmp_path / "home"
    if entries is not None:
        for name in (".", *entries):
            (folder / name).mkdir()
        folder.chmod(before)
    Home(folder).create()
    assert stat.S_IMODE(folder.stat().st_mode) == after


def test_an_address_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TXNFLOW_CACHE", str(tmp_path / "cache"))
    home = Home.find("s3://cards/models/")
    assert (str(home), Home.find(str(home))) == ("s3://cards/models", home)
    assert Home.around("s3://cards/models/runs/20250101-000000-abcd/model/") == (
        home,
        home.runs / "20250101-000000-abcd" / "model",
    )
    with pytest.raises(ConfigError, match="no address that txnflow can use"):
        Home.find("https://example.com/home")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
