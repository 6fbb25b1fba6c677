"""A category has one token, whether its events come from a file or from the server."""

import pyarrow as pa

from txnflow.data.database import connect
from txnflow.data.encoding.segments import category_hashes
from txnflow.features.tokenizer import CategoryField, Tokenizer


def test_common_rare_and_missing_values_get_the_same_tokens_from_a_file_as_from_a_list(tmp_path):
    known = ["it's", "a\0b", *(f"shop {number}" for number in range(300))]
    fields = [CategoryField(name="shop", values=known, buckets=97), CategoryField(name="new", values=[], buckets=97)]
    texts = [*known, "ab", "unseen", None]
    with connect(tmp_path, 10**9, 1) as con:
        con.register("events", pa.table({"c0": texts, "c1": texts}))
        hashes = ", ".join(category_hashes(Tokenizer.of([], fields, None)))
        [batch] = con.sql(f"SELECT *, {hashes} FROM events").to_arrow_table().combine_chunks().to_batches()
    for alias, field in zip(("c0", "c1"), fields, strict=True):
        assert field.encode(batch, alias).tokens.tolist() == field.tokens(batch[alias].to_pylist()).tolist()
