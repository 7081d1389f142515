"""Lexical ranking with BM25. Importing this module loads numpy."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import chain

import numpy as np
import Stemmer
from numpy.typing import NDArray

from depute.ranking.document import ToolDocument
from depute.ranking.stop_words import STOP_WORDS

# These words are placeholders for an argument, as in "pay someone", so a skill can fit without containing them.
_PLACEHOLDERS = re.compile(r"(some|any|every)(one|body|thing|where)|person|people|things?|stuff", re.IGNORECASE)

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han are tokenized as bigrams
_COMBINING = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # vowel signs and accents, which \w excludes
_TOKEN = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|((?:[^\W_{_UNSPACED}]|[{_COMBINING}]){{2,}})")

_K1, _B = 1.2, 0.5
_MAX_IDF = 6.0
"""The IDF of a term that occurs in one document. It is fixed, so that scores have one scale for any index size."""


def tokenize_text(text: str) -> list[str]:
    """Return the words of `text`, without stop words and numbers."""
    tokens = (bigram or word for bigram, word in _TOKEN.findall(unicodedata.normalize("NFKC", text)))
    return [token for token in tokens if token.casefold() not in STOP_WORDS and not token.isdigit()]


def stem_tokens(tokens: list[str]) -> list[str]:
    """Return the English stem of each of `tokens`, in lower case."""
    # A stemmer is not thread-safe, and one without a cache is cheap to create.
    stems: list[str] = Stemmer.Stemmer("english", 0).stemWords([token.casefold() for token in tokens])
    return stems


def extract_stems(text: str) -> frozenset[str]:
    """Return the stems of the words of `text`."""
    return frozenset(stem_tokens(tokenize_text(text)))


@dataclass(frozen=True, slots=True)
class LexicalQuery:
    """A tokenized and stemmed query."""

    text: str
    token_by_stem: dict[str, str]
    topic_stems: frozenset[str]
    """The stems without placeholders and proper nouns such as Tokyo or EUR, which are probably arguments."""

    @classmethod
    def from_text(cls, text: str) -> LexicalQuery:
        """Tokenize and stem `text`."""
        tokens = tokenize_text(text)
        stemmed_tokens = list(zip(stem_tokens(tokens), tokens, strict=True))
        has_lower_case = any(word.islower() for word in text.split())
        stripped_text = text.lstrip()
        topic_stems = frozenset(
            stem
            for stem, token in stemmed_tokens
            if not _PLACEHOLDERS.fullmatch(token)
            and (not (has_lower_case and token[0].isupper()) or stripped_text.startswith(token))
        )
        return cls(text, dict(stemmed_tokens), topic_stems)


class LexicalIndex:
    """An inverted index with BM25 scores. Unlike the bm25s library, it can add and remove single documents."""

    def __init__(self) -> None:
        self._fields_by_slot: dict[int, dict[str, tuple[str, ...]]] = {}
        self._postings: dict[str, dict[int, tuple[int, int]]] = {}
        """The term frequency and the document length, by stem and slot."""
        self._posting_arrays: dict[str, NDArray[np.int32]] = {}
        """A cache for queried stems, with three rows: slots, term frequencies and document lengths."""
        self._name_stem_counts: Counter[str] = Counter()
        self._total_length = 0

    def add_document(self, slot: int, document: ToolDocument) -> None:
        """Index `document` under `slot`, which must be free."""
        texts = {
            "name": document.name,
            "description": document.description,
            "examples": "\n".join(document.examples),
            "parameters": f"{document.parameters}\n{document.schema_details}",
        }
        self._fields_by_slot[slot] = {field: tuple(stem_tokens(tokenize_text(text))) for field, text in texts.items()}
        stems = self._get_weighted_stems(slot)
        self._total_length += len(stems)
        self._name_stem_counts.update(self._fields_by_slot[slot]["name"])
        for stem, frequency in Counter(stems).items():
            self._postings.setdefault(stem, {})[slot] = frequency, len(stems)
            self._posting_arrays.pop(stem, None)

    def remove_document(self, slot: int) -> None:
        """Remove the document in `slot`."""
        stems = self._get_weighted_stems(slot)
        self._total_length -= len(stems)
        for stem in self._fields_by_slot.pop(slot)["name"]:
            self._name_stem_counts[stem] -= 1
            if not self._name_stem_counts[stem]:
                del self._name_stem_counts[stem]
        for stem in set(stems):
            self._posting_arrays.pop(stem, None)
            del self._postings[stem][slot]
            if not self._postings[stem]:
                del self._postings[stem]

    def compute_scores(self, query: LexicalQuery, slot_count: int) -> NDArray[np.float32]:
        """Return the BM25 score of each of the first `slot_count` slots. It is zero where no term matches."""
        scores, document_count = np.zeros(slot_count, dtype=np.float32), len(self._fields_by_slot)
        for stem in query.token_by_stem:
            if postings := self._postings.get(stem):
                if stem not in self._posting_arrays:
                    rows = [(slot, *posting) for slot, posting in postings.items()]
                    self._posting_arrays[stem] = np.array(rows, np.int32).T
                slots, frequencies, lengths = self._posting_arrays[stem]
                idf = math.log((document_count + 1) / (len(postings) + 0.5)) / math.log((document_count + 1) / 1.5)
                length_norms = 1 - _B + _B * lengths * document_count / self._total_length
                scores[slots] += _MAX_IDF * idf * frequencies / (frequencies + _K1 * length_norms)
        return scores

    def _get_weighted_stems(self, slot: int) -> list[str]:
        fields = self._fields_by_slot[slot]
        return [*fields["name"], *(stem for stems in fields.values() for stem in stems)]  # the name counts twice

    def is_fit(self, query: LexicalQuery, slot: int) -> bool:
        """Return whether the document in `slot` matches enough terms of `query` to rule out coincidence.

        This counts terms and ignores the BM25 score, in which a term that occurs in every document has no weight.
        """
        hits = {field: query.token_by_stem.keys() & stems for field, stems in self._fields_by_slot[slot].items()}
        name_hits = hits["name"]
        text_hits = name_hits | hits["description"] | hits["examples"]
        all_hits = text_hits | hits["parameters"]
        if not text_hits:
            return False
        if len(all_hits) == 1:
            return all_hits >= query.topic_stems and bool(query.topic_stems or len(query.token_by_stem) == 1)
        # Require a third of the terms, or a weighted count of 7 for a long query, which is mostly arguments.
        return (
            3 * len(all_hits) >= len(query.topic_stems | all_hits)
            or len(all_hits) + len(text_hits) + len(name_hits) >= 7
        )

    def compute_coverage(self, query: LexicalQuery, slot: int) -> float:
        """Return the fraction of the stems of `query` that are in `slot`. A likely argument counts only if it is."""
        hits = query.token_by_stem.keys() & chain.from_iterable(self._fields_by_slot[slot].values())
        return len(hits) / (len(query.topic_stems | hits) or 1)

    def is_identifying_term(self, text: str) -> bool:
        """Return whether every word of `text` occurs in the name of some skill or agent, as a product's name does."""
        stems = extract_stems(text)
        return bool(stems) and all(self._name_stem_counts[stem] for stem in stems)

    def explain_match(self, query: LexicalQuery, slot: int) -> str:
        """List the matching tokens of `query`, each under the first field that contains it."""
        remaining_tokens, explanations = dict(query.token_by_stem), []
        for field, stems in self._fields_by_slot[slot].items():
            if tokens := [remaining_tokens.pop(stem) for stem in list(remaining_tokens) if stem in stems]:
                explanations.append(f"{field}: {', '.join(tokens[:4])}")
        return "; ".join(explanations) or "no words in common"
