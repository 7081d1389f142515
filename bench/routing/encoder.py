"""Loads the embedding model for a benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from bench.model import BenchmarkError
from depute.ranking.model_loader import get_model_loader
from depute.ranking.semantic import TextEncoder

_DOWNLOAD_TIMEOUT_SECONDS = 300.0


@contextmanager
def memoize_encoder(embeddings: str | None = None) -> Iterator[TextEncoder]:
    """Yield the process's encoder, which meanwhile embeds each request once, however many networks receive it."""
    loader = get_model_loader(embeddings)
    if not (encoder := loader.load_encoder(_DOWNLOAD_TIMEOUT_SECONDS)):
        raise BenchmarkError(f"The chooser cannot be measured: {loader.unavailable_reason}.")
    with patch.object(encoder, "embed_text", cache(encoder.embed_text)):
        yield encoder
