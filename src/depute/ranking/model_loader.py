"""Loads the embedding model, and downloads it in the background if it is not cached."""

import logging
import os
import sys
import threading
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from depute.errors import SetupError
from depute.options import EMBEDDING_FILES, parse_embeddings

if TYPE_CHECKING:
    from depute.ranking.semantic import TextEncoder

logger = logging.getLogger("depute.chooser")

MODEL_ID = "Xenova/all-MiniLM-L6-v2"
MODEL_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"

_REQUIRED_PACKAGES = ("onnxruntime", "tokenizers", "huggingface_hub")
_UNSUPPORTED_PYTHON = "the extra `embeddings` needs Python 3.14, for ONNX Runtime"
_RETRY_INTERVAL_SECONDS = 600.0


class EmbeddingModelLoader:
    """Loads the model from `source`, which is `hub`, `off` or a model directory. Thread-safe."""

    def __init__(self, source: str) -> None:
        self.unavailable_reason = (
            "embeddings are turned off" if source == "off" else "the embedding model is not loaded yet"
        )
        self._source = source
        self._encoder: TextEncoder | None = None
        self._lock = threading.Lock()
        self._download_thread: threading.Thread | None = None
        self._last_attempt_at = 0.0
        self._next_attempt_at = float("inf" if source == "off" else "-inf")

    def load_encoder(self, download_timeout: float = 0) -> TextEncoder | None:
        """Return the encoder, or None with the cause in `unavailable_reason`.

        If the model is not on disk, start its download and wait until `download_timeout` seconds after that start.
        """
        self._load_or_start_download()
        if download_timeout and (thread := self._download_thread):
            thread.join(max(0, self._last_attempt_at + download_timeout - time.monotonic()))
            self._load_or_start_download()
        return self._encoder

    def _load_or_start_download(self) -> None:
        with self._lock:
            if self._encoder or time.monotonic() < self._next_attempt_at:
                return
            self._last_attempt_at, self._next_attempt_at = time.monotonic(), float("inf")
            if not all(map(find_spec, _REQUIRED_PACKAGES)):
                self.unavailable_reason = (
                    _UNSUPPORTED_PYTHON if sys.version_info >= (3, 15) else "the extra `embeddings` is not installed"
                )
            elif paths := self._find_model_files():
                self._load_model_files(paths)
            else:
                self.unavailable_reason = "the embedding model is still downloading"
                self._download_thread = threading.Thread(
                    target=self._download_model, name="depute-download", daemon=True
                )
                self._download_thread.start()

    def _find_model_files(self) -> list[Path]:
        if self._source != "hub":
            return [Path(self._source, name) for name in EMBEDDING_FILES]
        from huggingface_hub import try_to_load_from_cache

        paths = [try_to_load_from_cache(MODEL_ID, name, revision=MODEL_REVISION) for name in EMBEDDING_FILES]
        return [Path(str(path)) for path in paths] if all(isinstance(path, str) for path in paths) else []

    def _load_model_files(self, paths: list[Path]) -> None:
        try:
            from depute.ranking.encoder import OnnxEncoder

            encoder = OnnxEncoder(*paths)
            encoder.embed_text("")  # an incompatible model must fail here, not during a request
            self._encoder = encoder
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            self._record_failure("loaded", error)

    def _download_model(self) -> None:
        from huggingface_hub import hf_hub_download

        logging.getLogger("huggingface_hub").handlers.clear()  # its own handler would duplicate each record
        logger.info("Downloading %s (24 MB) to the cache. Ranking is lexical only until this completes.", MODEL_ID)
        try:
            for name in EMBEDDING_FILES:
                hf_hub_download(MODEL_ID, name, revision=MODEL_REVISION)
        except Exception as error:
            self._record_failure("downloaded", error)
        else:
            self._next_attempt_at = float("-inf")

    def _record_failure(self, action: str, error: Exception) -> None:
        self.unavailable_reason = f"the embedding model could not be {action}"
        self._next_attempt_at = time.monotonic() + _RETRY_INTERVAL_SECONDS
        logger.warning("Ranking is lexical only, because %s: %s", self.unavailable_reason, error)


def get_model_loader(source: str | None) -> EmbeddingModelLoader:
    """Return the process-wide loader for `source`. None means `DEPUTE_EMBEDDINGS`, or `hub` if that is unset.

    Raises:
        SetupError: `source` is not `hub`, `off` or a directory with the model files.
    """
    try:
        return _get_cached_loader(parse_embeddings(source or os.environ.get("DEPUTE_EMBEDDINGS") or "hub"))
    except ValueError as error:
        raise SetupError(f"Invalid setting `embeddings`: {error}") from None


_get_cached_loader = cache(EmbeddingModelLoader)
