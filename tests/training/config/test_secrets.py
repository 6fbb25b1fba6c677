import pytest

from txnflow.training.errors import DataError, without_secrets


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
        ("sqlite:////home/ada@corp/mlflow.db", None),
        ("MLflow at http://host:5000 has no cards@champion", None),
        ("Did you mean http://host? Or /data/day-?.csv", None),
    ],
)
def test_secrets_are_hidden_in_text_and_in_every_error(text, shown):
    assert without_secrets(text) == str(DataError(text)) == (shown or text)
