import pytest

from support.commands import read
from txnflow.errors import DataError
from txnflow.masking import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://ada:p@ss/w@host/x", "https://***@host/x"),
        ("https://token@host", "https://***@host"),
        ("mysql://ada:two words@host/db is down", "mysql://***@host/db is down"),
        ("redis://:s3@host", "redis://***@host"),
        ("/work/s3:/key:s3/cret@bucket/a.csv is missing", "/work/s3:/***@bucket/a.csv is missing"),
        ("at mysql://host/db?password=s3 now", "at mysql://host/db?*** now"),
        ('Cannot read "/work/https:/host/a.csv?sig=s3&se=1".', 'Cannot read "/work/https:/host/a.csv?***".'),
        ("See https://host/?token=s3. Then retry.", "See https://host/?***. Then retry."),
        ("mssql:///?odbc_connect=Driver={SQL Server};PWD=s3;", "mssql:///?*** Server};PWD=***;"),
        ("sqlite:////home/ada@corp/mlflow.db", None),
        ("MLflow at http://host:5000 has no cards@champion", None),
        ("Did you mean http://host? Or /data/day-?.csv", None),
    ],
)
def test_secrets_are_hidden_in_text_and_in_every_error(text, shown):
    assert without_secrets(text) == str(DataError(text)) == (shown or text)


URI = "postgresql://ada:hunter2@127.0.0.1/db"


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("", ["check", "c.yaml", "--set", f"data.path={URI}"]),
        ("", ["check", "c.yaml", "--set", f"tracking.url={URI}"]),
        ("", ["check", "c.yaml", "--set", URI]),
        ("", ["check", "c.yaml", URI]),
        ("", ["check", URI]),
        ("", ["init", URI]),
        ("", ["status", URI]),
        ("", ["score", "t.csv", "--model", URI, "-o", "out.csv"]),
        (f"seed: {URI}", ["check", "c.yaml"]),
        (f"seed: {'x' * 176}{URI}", ["check", "c.yaml"]),
        (f"tracking: {URI}", ["check", "c.yaml"]),
        (f"tracking: {{uri: [{URI}]}}", ["check", "c.yaml"]),
        (f"tracking: {{uri: '{URI}", ["check", "c.yaml"]),
        (f"pretrain: {{from: '{URI}'}}", ["check", "c.yaml"]),
    ],
)
def test_a_password_in_the_wrong_place_is_neither_shown_nor_stored(tmp_path, monkeypatch, capfd, line, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(f"data: {{path: t.csv, entity: card, time: at}}\n{line}")
    code, shown = read(capfd, *arguments)
    assert code == 2 and "hunter" not in shown
    assert {path.name for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()} <= {
        "c.yaml"
    }
