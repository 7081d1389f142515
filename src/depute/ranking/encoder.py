"""Embeds text with MiniLM on one thread. Importing this module requires the extra `embeddings`."""

import hashlib
import logging
import os
import sqlite3
import threading
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # official builds send telemetry unless this is set before import

import numpy as np
import onnxruntime
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, Truncation

from depute.ranking.semantic import Vector, normalize_vector

logger = logging.getLogger("depute.chooser")

_MAX_TOKENS = 128
_MAX_CHARACTERS = 2000
_FIRST_WORD_TOKEN_ID = 1996
"""BERT's vocabulary lists special tokens and single characters first, then words in descending order of frequency."""
_POOLING_VERSION = b"by rarity, 1"
"""Part of each cache key. Change it whenever the output of `embed_text` changes."""


class OnnxEncoder:
    """A thread-safe `TextEncoder`. It does not batch: with int8 quantization, a text's vector depends on its batch."""

    def __init__(self, model_path: Path, tokenizer_path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(tokenizer_path).compile()
        self._model_digest = hashlib.sha256(
            model_path.read_bytes() + tokenizer_path.read_bytes() + _POOLING_VERSION
        ).digest()
        self._lock = threading.Lock()
        self._cache: sqlite3.Connection | None = None
        try:
            cache = sqlite3.connect(cached_assets_path("depute") / "vectors.db", check_same_thread=False)
            cache.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
                "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL)"
            )
            self._cache = cache
        except (OSError, sqlite3.Error) as error:
            logger.warning("The embedding cache vectors.db could not be opened and is disabled: %s", error)

    def embed_text(self, text: str) -> Vector:
        """Return the normalized mean of the token vectors, with frequent tokens weighted down."""
        sanitized_text = text[:_MAX_CHARACTERS].encode(errors="replace").decode()
        tokens = self._tokenizer.encode(sanitized_text, padding=None, truncation=Truncation(_MAX_TOKENS))
        ids = np.array([tokens.ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        [hidden_states] = self._session.run(None, inputs)[0]
        frequency_ranks = np.where(ids[0] < _FIRST_WORD_TOKEN_ID, 10, ids[0] - _FIRST_WORD_TOKEN_ID + 30)
        return normalize_vector(np.einsum("t,td->d", frequency_ranks / (frequency_ranks + 100), hidden_states))

    def embed_with_cache(self, texts: Sequence[str]) -> list[Vector]:
        """Embed `texts` through the disk cache. Use it only for skill metadata, since queries may be private."""
        keys = [hashlib.sha256(self._model_digest + text.encode(errors="replace")).digest() for text in texts]
        placeholders = ",".join("?" * len(keys))
        vectors = dict(self._execute_sql(f"SELECT key, vector FROM vectors WHERE key IN ({placeholders})", keys))
        for key, text in zip(keys, texts, strict=True):
            if key not in vectors:
                vectors[key] = self.embed_text(text).tobytes()
                self._execute_sql("INSERT OR IGNORE INTO vectors VALUES (?, ?)", (key, vectors[key]))
        return [np.frombuffer(vectors[key], dtype=np.float32) for key in keys]

    def _execute_sql(self, statement: str, parameters: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
        with self._lock:
            if self._cache is None:
                return []
            try:
                with self._cache:
                    return self._cache.execute(statement, parameters).fetchall()
            except sqlite3.Error as error:
                logger.warning("A query on the embedding cache vectors.db failed, so the cache is disabled: %s", error)
                self._cache = None
                return []
