"""The operators on strings, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from versus import agree

RNG = np.random.default_rng(0)
TEXTS = np.array(
    [
        *[
            "",
            " ",
            " a\tb  c d ",
            "The cat's 2nd hat, ab-ab.",
            "a\nb",
            "Éßİ ǅᾳ Σς",
            "aaab",
            "x{,2}",
        ],
        *[
            "ab",
            "AB",
            "a",
            "b",
            "é",
            "٣",
            "7",
            "_",
            "-",
            "&",
            "[",
            "]",
            "<",
            "K",
            "\v",
            "a.b",
            "αβ",
        ],
    ],
    object,
)
PATTERNS = [
    *[r"\w+", r"\W+", r"\d", r"\s+", r"[^\S\n]", r"[\w-]+", r"\b\w\w+\b", r"\B.", r"(?i)\w", r"."],
    *[r"a|ab", r"(a|b)*?b", r"a{2,}b?", r"(ab?){1,2}", r"x{,2}", r"(a*)*", r"(|a)+b", r"(?s).+"],
    *[r"^a", r"b$", r"(?m)^b$", r"\Aa.*\z", r"(?i)ab|é", r"(?P<x>a)(?:b)", r"\Qa.b\E", r"\141\x62"],
    *[r"\pL+", r"\p{Greek}+", r"\p{^L}", r"[\PL]", r"[[:alpha:]]+", r"[^[:^digit:]]", r"\<|\x{e9}"],
    *[
        r"[a&&b]",
        r"[[a]",
        r"[]a]",
        r"[+--]",
        r"[a-]",
        r"[\d-a]",
        r"[^a-zA-Z0-9_]+",
        r"]",
        r"[\]\[]",
    ],
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(pattern):
    agree("RegexFullMatch", TEXTS, pattern=pattern)
    shared = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
    agree("com.microsoft.Tokenizer", TEXTS, **shared, tokenexp=pattern)
    agree("com.microsoft.Tokenizer", TEXTS, **shared, separators=[pattern])


def test_tokenizer():
    shared = {"mark": 1, "pad_value": "#"}
    for x in TEXTS[:6].reshape(2, 3), TEXTS[:1], TEXTS[:0]:
        agree("com.microsoft.Tokenizer", x, **shared, mincharnum=1, separators=[""])
        agree("com.microsoft.Tokenizer", x, **shared, mincharnum=2, separators=[" ", "[-,]", "^a"])
        agree("com.microsoft.Tokenizer", x, **shared, mincharnum=3, tokenexp=r"\S+")


def test_split_and_concat():
    for delimiter, most in itertools.product([None, " ", "ab"], [None, -1, 0, 1]):
        agree("StringSplit", TEXTS, outputs=2, delimiter=delimiter, maxsplit=most)
    agree("StringConcat", TEXTS[:3, None], TEXTS)


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_normalizer(locale):
    for case, sensitive in itertools.product(["LOWER", "UPPER", "NONE"], [0, 1]):
        rules = {"case_change_action": case, "is_case_sensitive": sensitive}
        agree("StringNormalizer", TEXTS[None], **rules, locale=locale, stopwords=["ab", "É"])


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams(mode):
    grams = [list(itertools.product(range(3), repeat=length))[::2] for length in (1, 2, 3)]
    pool, count = np.concatenate([np.ravel(part) for part in grams]), sum(map(len, grams))
    x, shared = RNG.integers(0, 4, (3, 30)), {"mode": mode, "weights": RNG.random(count)}
    shared |= {"ngram_counts": [0, 2, 12], "ngram_indexes": RNG.permutation(count)}
    for least, most, skips in (1, 1, 2), (1, 3, 0), (2, 3, 2), (1, 2, 50), (3, 3, 1):
        shared |= {"min_gram_length": least, "max_gram_length": most, "max_skip_count": skips}
        agree("TfIdfVectorizer", x, **shared, pool_int64s=pool)
        words = x[0].astype(str).astype(object)
        agree("TfIdfVectorizer", words, **shared, pool_strings=pool.astype(str).tolist())


def test_hashes():
    for x in TEXTS, *(RNG.integers(0, 1 << 30, (2, 3)).astype(dtype) for dtype in "iIqQfd"):
        agree("com.microsoft.MurmurHash3", x)
        agree("com.microsoft.MurmurHash3", x, seed=-5, positive=0)
