"""Free text as hashed n-grams: its words, pairs of words, and runs of three and four characters.

Stored models depend on every detail here. The hash is integer arithmetic on code points, so it is the same everywhere.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

MAX_CHARACTERS = 500
"""The rest of a longer text is not read."""
MAX_NGRAMS = 256
NO_NGRAM = 0
"""It pads a text's row of n-grams."""
_CHARACTER_NGRAMS = (3, 4)
_TEXTS_AT_ONCE = 1 << 11
_BASE = 0x9E3779B97F4A7C15
_INVERSE_BASE = pow(_BASE, -1, 2**64)
# Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED_RUN = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]+"
)
_ACCENTS = range(0x300, 0x370)
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)


class _Replacements(dict[int, str]):
    """A table for `str.translate` that fills itself. A regular expression's \\w would split Indic words at vowels."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category[0] in "PZ" or category in ("Cc", "Cs", "Sm", "Sk") or character == "\u200b":
            self[code] = " "
        elif category == "Cf" or code in _ACCENTS or code in _VARIATION_SELECTORS:
            self[code] = ""
        elif category[0] == "S":  # an emoji or a currency sign is a word
            self[code] = f" {character} "
        else:
            self[code] = str(unicodedata.decimal(character, character))
        return self[code]


_REPLACEMENTS = _Replacements()


def words(text: str) -> list[str]:
    """Without letter case, accents or punctuation. In a script without spaces, every two neighbouring characters."""
    folded = unicodedata.normalize("NFKD", text[:MAX_CHARACTERS]).casefold()
    plain = unicodedata.normalize("NFC", folded.translate(_REPLACEMENTS))
    return _UNSPACED_RUN.sub(_character_pairs, plain).split()


def _character_pairs(match: re.Match[str]) -> str:
    run = match.group()
    pairs = [run[start : start + 2] for start in range(max(len(run) - 1, 1))]
    return f" {' '.join(pairs)} "


def hashed_ngrams(texts: Sequence[list[str]], width: int, buckets: int, seed: int) -> np.ndarray:
    """[texts, width] uint16: the buckets of each text's distinct n-grams, from 1 to `buckets - 1`, and then NO_NGRAM.

    A text is a list of `words`. If it has too many n-grams, it keeps its words, and of the others those with the least
    hashes, so that similar texts keep the same ones.
    """
    ngrams = np.zeros((len(texts), width), np.uint16)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        keys = _sorted_keys(texts[start : start + _TEXTS_AT_ONCE], seed)
        text_numbers = (keys >> 33).astype(np.int64)
        counts = np.bincount(text_numbers)
        slots = np.arange(len(keys)) - (counts.cumsum() - counts)[text_numbers]
        kept = slots < width
        ngrams[start + text_numbers[kept], slots[kept]] = 1 + keys[kept].astype(np.uint32) % (buckets - 1)
    return ngrams


def _sorted_keys(texts: Sequence[list[str]], seed: int) -> np.ndarray:
    """A key for each distinct n-gram of each text: the text's number, a bit that is 0 for a word, and a 32-bit hash."""
    lines = [f" {' '.join(text)} " for text in texts]
    codes = np.frombuffer("".join(lines).encode("utf-32-le"), "<u4")
    text_numbers = np.repeat(np.arange(len(lines), dtype=np.uint64), list(map(len, lines)))
    spaces = np.flatnonzero(codes == ord(" "))
    places = np.arange(len(codes))
    # Each n-gram runs from a first to a last character. The first row is the words, with the spaces around them.
    spans = [(spaces[:-1], spaces[1:]), (spaces[:-2], spaces[2:])]
    spans += [(places[: 1 - length], places[length - 1 :]) for length in _CHARACTER_NGRAMS]
    first, last = np.concatenate(spans, axis=1)
    is_word = np.arange(len(first)) < len(spaces) - 1
    is_within_a_text = (text_numbers[first] == text_numbers[last]) & (last - first > 1)
    first, last, is_word = first[is_within_a_text], last[is_within_a_text], is_word[is_within_a_text]

    # Only whole words tell digits apart, or references and dates would make most of a text's n-grams noise.
    without_digits = np.where((codes >= ord("0")) & (codes <= ord("9")), ord("0"), codes)
    powers = np.full(len(codes), _BASE, np.uint64).cumprod()
    inverse_powers = np.full(len(codes), _INVERSE_BASE, np.uint64).cumprod()
    spellings = np.stack([without_digits, codes])
    sums = (spellings * powers).cumsum(axis=1)
    spelling = is_word.astype(np.intp)
    polynomials = (sums[spelling, last] - sums[spelling, first]) * inverse_powers[first] + spellings[spelling, first]
    hashes = _mixed(polynomials + np.uint64(seed)) >> 32
    keys = np.sort(text_numbers[first] << 33 | (~is_word).astype(np.uint64) << 32 | hashes)
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return keys[is_new]


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    hashes = (hashes ^ hashes >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ hashes >> 27) * np.uint64(0x94D049BB133111EB)
    return hashes ^ hashes >> 31


def distinct_texts(ngrams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of [events, width] n-grams, and each event's place among those. Unlike numpy, it sorts none."""
    width = ngrams.shape[1]
    buffers = [None, pa.py_buffer(np.ascontiguousarray(ngrams))]
    encoded = pa.Array.from_buffers(pa.binary(width * ngrams.itemsize), len(ngrams), buffers).dictionary_encode()
    places = encoded.indices.to_numpy().astype(np.int64)
    examples = np.zeros(len(encoded.dictionary), np.int64)
    examples[places] = np.arange(len(places))
    return ngrams[examples], places


def pooled_vectors(vectors: np.ndarray, ngrams: np.ndarray) -> np.ndarray:
    """[events, rank]: the sum of the vectors of each event's n-grams, over the root of their number. NaN for none."""
    texts, places = distinct_texts(ngrams)
    sums = np.zeros((len(texts), vectors.shape[1]), np.float32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = slice(start, start + _TEXTS_AT_ONCE)
        sums[chunk] = vectors.take(texts[chunk], axis=0).sum(axis=1)
    counts = np.count_nonzero(texts, axis=1, keepdims=True)
    return (sums / np.sqrt(np.where(counts > 0, counts, np.nan), dtype=np.float32))[places]
