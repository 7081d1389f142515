"""Semantic ranking by the cosine similarity of embeddings. Importing this module loads numpy."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from depute.ranking.document import ToolDocument
from depute.ranking.lexical import tokenize_text

Vector = NDArray[np.float32]

_MAX_EXAMPLES, _MAX_KEYWORDS, _MAX_SUMMARY_CHARACTERS = 20, 24, 300
_BEST_KEYWORD_WEIGHT, _MEAN_KEYWORD_WEIGHT = 0.4, 0.5
_MAX_QUERY_CHARACTERS, _LONG_QUERY_CHARACTERS, _MAX_SENTENCE_CHARACTERS = 2000, 500, 250
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.?!:])\s+|\n")
_MIN_SENTENCE_WORDS = 3
# Capitalized words within a sentence, words with digits, and quotations.
_LIKELY_ARGUMENT = re.compile(r"""(?<![.?!] )(?<=\s)[A-Z][a-z]\w+|(?<!\S)\S*\d\S*|(?<!\w)'[^']*'|"[^"]*\"""")
_FIRST_NON_LATIN_CHARACTER = "\u0250"
_NON_LATIN_TEXT = re.compile(r"[\u0400-\u1dff\u3000-\ud7ff\uff00-\uffef]+")  # Greek stays, for its use in formulas


class TextEncoder(Protocol):
    """Converts text to unit vectors."""

    def embed_text(self, text: str) -> Vector:
        """Return the vector of `text`, and write nothing to disk."""

    def embed_with_cache(self, texts: Sequence[str]) -> list[Vector]:
        """Return a vector for each of `texts`, through a disk cache."""


def normalize_vector(vector: NDArray[Any]) -> Vector:
    """Scale `vector` to unit length."""
    normalized: Vector = (vector / np.linalg.norm(vector)).astype(np.float32)
    return normalized


def is_latin_script(text: str) -> bool:
    """Return whether most letters of `text` are Latin. The model gives similar vectors to all other texts."""
    letters = [character for character in text[:_MAX_QUERY_CHARACTERS] if character.isalpha()]
    return 2 * sum(letter < _FIRST_NON_LATIN_CHARACTER for letter in letters) > len(letters)


def embed_query(encoder: TextEncoder, text: str, is_identifying_term: Callable[[str], bool]) -> Vector:
    """Average the vectors of `text` with and without its likely arguments, such as "Paris" in "weather in Paris".

    A word for which `is_identifying_term` is true, such as "Jira" in "my Jira tickets", is not an argument.
    """
    text = text.strip()[:_MAX_QUERY_CHARACTERS]
    stripped_text = _LIKELY_ARGUMENT.sub(lambda match: match[0] if is_identifying_term(match[0]) else "", text)
    vector = encoder.embed_text(text)
    if stripped_text == text or not is_latin_script(stripped_text):
        return vector
    return normalize_vector(vector + encoder.embed_text(stripped_text))


def embed_outer_sentences(encoder: TextEncoder, text: str) -> list[Vector]:
    """Embed the first and last sentences of a long `text`, where its request usually is. A short one gives none."""
    if len(text) <= _LONG_QUERY_CHARACTERS:
        return []
    sentences = [part for part in _SENTENCE_BOUNDARY.split(text) if len(part.split()) >= _MIN_SENTENCE_WORDS]
    outer_sentences = dict.fromkeys(part[:_MAX_SENTENCE_CHARACTERS] for part in (*sentences[:1], *sentences[-2:]))
    return [encoder.embed_text(sentence) for sentence in outer_sentences if is_latin_script(sentence)]


def _embed_document(encoder: TextEncoder, document: ToolDocument) -> Vector:
    """Combine the vectors of growing prefixes, so that long text does not outweigh the name and the summary."""
    name, description = document.skill_name, _remove_unreadable_text(document.description)
    summary = description.strip().partition("\n\n")[0][:_MAX_SUMMARY_CHARACTERS]
    full_text = f"{name}: {description} {_remove_unreadable_text(document.parameters)}".strip()
    examples = list(filter(is_latin_script, document.examples))[:_MAX_EXAMPLES]
    name_vector, summary_vector, full_vector, *example_vectors = encoder.embed_with_cache(
        [name, f"{name}: {summary}".strip(), full_text, *examples]
    )
    vector = normalize_vector(name_vector + summary_vector + 2 * full_vector)
    return normalize_vector(vector + 1.5 * np.mean(example_vectors, axis=0)) if example_vectors else vector


def _remove_unreadable_text(text: str) -> str:
    """Remove other scripts than Latin, which would make all the skills that use them resemble each other."""
    return _NON_LATIN_TEXT.sub(" ", text)


class SemanticIndex:
    """A matrix with one unit vector for each slot, and the vectors of each slot's keywords."""

    def __init__(self) -> None:
        self._matrix: Vector = np.zeros((0, 0), dtype=np.float32)
        self._keyword_vectors: dict[int, list[Vector]] = {}
        self._vector_by_keyword: WeakValueDictionary[str, Vector] = WeakValueDictionary()

    def add_document(self, slot: int, document: ToolDocument, encoder: TextEncoder) -> None:
        """Embed `document` into row `slot`, and grow the matrix if necessary."""
        vector = _embed_document(encoder, document)
        if slot >= len(self._matrix):
            self._matrix = np.pad(self._matrix, ((0, slot + 1), (0, len(vector) - self._matrix.shape[1])))
        self._matrix[slot] = vector
        text = _remove_unreadable_text(f"{document.skill_name} {document.description}").lower()
        keywords = list(dict.fromkeys(tokenize_text(text)))[:_MAX_KEYWORDS]
        vectors = {word: known for word in keywords if (known := self._vector_by_keyword.get(word)) is not None}
        if new_keywords := [word for word in keywords if word not in vectors]:
            vectors.update(zip(new_keywords, encoder.embed_with_cache(new_keywords), strict=True))
            self._vector_by_keyword.update(vectors)
        self._keyword_vectors[slot] = [vectors[word] for word in keywords]

    def get_vector(self, slot: int) -> Vector:
        """Return the vector in row `slot`."""
        vector: Vector = self._matrix[slot]
        return vector

    def compute_keyword_score(self, vector: Vector, slot: int) -> float:
        """Compare `vector` with single words of the skill in `slot`, which its own vector blurs. Never negative."""
        if not self._keyword_vectors[slot]:
            return 0
        keyword_vectors = np.array(self._keyword_vectors[slot])
        cosines = np.einsum("kd,d->k", keyword_vectors, vector)
        mean_cosine = cosines.sum() / np.linalg.norm(keyword_vectors.sum(axis=0))
        return max(0, float(_BEST_KEYWORD_WEIGHT * cosines.max() + _MEAN_KEYWORD_WEIGHT * mean_cosine))

    def compute_similarities(self, vector: Vector, slot_count: int) -> Vector:
        """Return the dot product of `vector` with each of the first `slot_count` rows."""
        # `@` uses BLAS, whose threads would busy-wait on the cores that the server needs.
        cosines: Vector = np.einsum("sd,d->s", self._matrix[:slot_count], vector)
        return np.pad(cosines, (0, slot_count - len(cosines)))

    def compute_centroid(self, slots: list[int], weights: Vector) -> Vector:
        """Return the weighted mean of the vectors in `slots`."""
        centroid: Vector = np.einsum("s,sd->d", weights / weights.sum(), self._matrix[slots])
        return centroid
