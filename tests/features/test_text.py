"""Free text as n-grams, a keyword and factors."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from txnflow.config.data import FeaturesConfig
from txnflow.features.ngrams import MAX_CHARACTERS, MAX_NGRAMS, hashed_ngrams, words
from txnflow.features.tokenizer import MISSING, TextField, Tokenizer

SHOPS = ["Tesco Stores", "Shell petrol", "Café Nero"]
TRAINING = [f"CARD PAYMENT {SHOPS[number % 3]} ref {7919 * number}" for number in range(90)]


def fitted(texts):
    return TextField.fit("memo", SimpleNamespace(sample=lambda count: Counter(texts)), FeaturesConfig())


def ngrams_of(text, width=MAX_NGRAMS):
    return set(hashed_ngrams([words(text)], width, 65_536, 0)[0].tolist()) - {0}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("AMZN*Mktp  UK/12-3", "amzn mktp uk 12 3"),
        ("Cafe\u0301 STRAßE İzmir", "cafe strasse izmir"),
        ("ＴＥＳＣＯ ١٢٣", "tesco 123"),
        ("ΚΑΦΈΣ Аптека", "καφεσ аптека"),
        ("किराना दुकान", "किराना दुकान"),
        ("스타벅스 강남점", "스타벅스 강남점"),
        ("東京電力ATM 茶", "東京 京電 電力 atm 茶"),
        ("ｾﾌﾞﾝ", "セブ ブン"),
        ("ร้าน", "ร้ ้า าน"),
        ("rent🏠\u200bju\u00adne\0", "rent 🏠 june"),
        ("***", ""),
    ],
)
def test_words_are_the_same_however_they_are_written(text, expected):
    assert words(text) == expected.split()


def test_the_hash_never_changes():
    assert hashed_ngrams([["ab", "東1"]], 16, 16_384, 7).tolist() == [
        [4409, 6103, 4538, 14759, 13244, 15907, 13471, 5547, 4409, 13254, 11160, 6681, 0, 0, 0, 0]
    ]


@pytest.mark.parametrize(
    ("text", "similar", "other"),
    [("SAINSBURYS 0412", "Sainsbury's 9981", "Shell 0412"), ("星巴克咖啡北京店", "上海星巴克咖啡", "中国石油加油站")],
)
def test_similar_texts_share_ngrams(text, similar, other):
    assert len(ngrams_of(text) & ngrams_of(similar)) > len(ngrams_of(text) & ngrams_of(other)) + 5


def test_texts_that_differ_in_a_reference_differ_in_one_ngram():
    assert len(ngrams_of("invoice 123456 paid") - ngrams_of("invoice 987650 paid")) == 1


def test_a_long_text_keeps_its_words_up_to_the_limit():
    text = " ".join(f"word{letter}" for letter in "abcdefghijklmnopqrst")
    assert all(ngrams_of(word, 1) <= ngrams_of(text, 32) for word in text.split())
    assert words("x" * (MAX_CHARACTERS - 2) + " yz")[1:] == ["y"]


def test_an_events_encoding_is_the_same_in_any_batch_from_a_file_or_the_server():
    field = fitted(TRAINING)
    texts = [*TRAINING * 30, *(f"new shop {number}" for number in range(2_500)), None, "***", "东京" * 9_000]
    together = field.encode(pa.record_batch({"x0": texts}), "x0")
    factors = field.factors(together.ngrams)
    for row in (0, 100, -4, -3, -2, -1):
        alone = field.encode({"x0": [texts[row]]}, "x0")
        assert alone.tokens[0] == together.tokens[row]
        np.testing.assert_array_equal(alone.ngrams[0], together.ngrams[row])
        np.testing.assert_array_equal(field.factors(alone.ngrams)[0], factors[row])
    assert together.tokens[-3] == MISSING
    assert not together.ngrams[-3].any()
    assert np.isnan(factors[-3]).all()


def test_a_new_text_gets_the_keyword_and_the_factors_of_its_like():
    field = fitted(TRAINING)
    encoded = field.encode({"x0": [*TRAINING[:3], "card payment CAFE NERO 555", "unheard of"]}, "x0")
    assert list(map(field.describe, encoded.tokens)) == ["tesco", "shell", "cafe", "cafe", "a rare value"]
    factors = field.factors(encoded.ngrams)[:, :3]
    assert np.linalg.norm(factors[:3] - factors[3], axis=1).argmin() == 2


@pytest.mark.parametrize("training", [[], ["***"], ["same"] * 50])
def test_a_column_that_says_nothing_in_training_can_be_stored_and_used(training, tmp_path):
    Tokenizer.of([], [], None, texts=[fitted(training)]).write(tmp_path / "tokenizer.json")
    tokenizer = Tokenizer.read(tmp_path / "tokenizer.json")
    ngrams = tokenizer.encode({"time": [0, 0], "x0": ["same", "other"]})["ngrams"]
    [(_, factors)] = tokenizer.text_factors(ngrams)
    assert (np.abs(factors) < 10).all()
