"""Searches a directory of documents: by default, the expense policy beside this file."""

import logging
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import bm25s
import charset_normalizer
from pydantic import BaseModel, Field
from pydantic_settings import BaseSettings, SettingsConfigDict
from Stemmer import Stemmer

from depute import Agent, Runtime, SkillError

DEFAULT_DIRECTORY = Path(__file__).resolve().parent / "policy"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of precedence: nearly all bytes are valid Windows-1252. UTF-16 requires a byte order mark."""

type DocumentVersion = tuple[Path, int, int]
"""A file's path, modification time and status change time, in nanoseconds."""

logger = logging.getLogger("depute.library")
logging.getLogger("bm25s").setLevel(logging.NOTSET)  # importing bm25s sets its level to DEBUG


class Settings(BaseSettings):
    """The agent's configuration, read from `LIBRARY_*` environment variables."""

    model_config = SettingsConfigDict(env_prefix="LIBRARY_", env_ignore_empty=True)

    directory: Path = Field(DEFAULT_DIRECTORY, validation_alias="LIBRARY_FOLDER")
    trusted: bool = False
    """Whether only trusted users can write to `directory`. If not, results have the taint label `untrusted`."""


settings = Settings()
agent = Agent("library", "Finds passages in the company's documents, such as its expense policy.")


class Passage(BaseModel):
    """One paragraph of a document."""

    document: str = Field(description="The file's path, relative to the document directory.")
    heading: str = Field(description="The heading that precedes the passage; empty if there is none.")
    text: str = Field(description="One paragraph, verbatim.")


@agent.skill(
    effect="pure",
    untrusted=settings.directory != DEFAULT_DIRECTORY and not settings.trusted,
    tags=["documents", "policy", "rules"],
    examples=["What does the expense policy say about hotels?", "Find the rule on taxi receipts"],
)
def search(
    runtime: Runtime,
    query: Annotated[str, Field(min_length=1, max_length=2000)],
    limit: Annotated[int, Field(ge=1, le=20)] = 3,
) -> list[Passage]:
    """Use to search the company's documents, such as the expense policy, for passages to quote, best first.

    Do not use to search the web or to look up payments.

    Args:
        query: Words that the passage should contain. If no passage has any of them, the result is empty.
        limit: The maximum number of passages to return.
    """
    passages, index, warnings = build_index(list_documents())
    for warning in warnings:
        runtime.write(warning)
    if not (query_terms := tokenize_texts([query])[0]):
        return []
    scores = index.get_scores(query_terms)
    return [passages[row] for row in (-scores).argsort(kind="stable")[:limit] if scores[row] > 0]


def list_documents() -> tuple[DocumentVersion, ...]:
    """Return the current version of each `.md` and `.txt` file in the document directory, except hidden ones."""
    directory = get_document_directory()
    return tuple(
        (path, (stat := path.stat()).st_mtime_ns, stat.st_ctime_ns)
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in (".md", ".txt")
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def get_document_directory() -> Path:
    """Return `LIBRARY_FOLDER`, with `~` expanded."""
    return settings.directory.expanduser()


@lru_cache(maxsize=1)
def build_index(documents: tuple[DocumentVersion, ...]) -> tuple[list[Passage], bm25s.BM25, list[str]]:
    """Return the passages, their BM25 index, and a warning for each unreadable file.

    Args:
        documents: The files to index. It is the cache key, so an edit or a change of permissions rebuilds the index.

    Raises:
        SkillError: No file has searchable text.
    """
    directory = get_document_directory()
    passages: list[Passage] = []
    warnings = []
    for path, *_ in documents:
        document = path.relative_to(directory).as_posix()
        try:
            passages += split_passages(document, read_text(path))
        except (OSError, UnicodeError) as error:
            warnings.append(f"Skipped {document}: {getattr(error, 'strerror', error)}.")
            logger.warning(warnings[-1])
    corpus = tokenize_texts([f"{passage.heading} {passage.text}" for passage in passages])
    if not any(corpus):
        hint = "The library has no searchable text. Set LIBRARY_FOLDER to a directory with .md or .txt files."
        raise SkillError(" ".join([hint, *warnings]))
    index = bm25s.BM25()
    index.index(corpus, show_progress=False)
    return passages, index, warnings


def read_text(path: Path) -> str:
    """Return a file's text, decoded with the first of `ENCODINGS` in which it is valid.

    Args:
        path: The file to read.

    Raises:
        OSError: The file cannot be read.
        UnicodeError: The file is binary, or valid in none of `ENCODINGS`.
    """
    # charset_normalizer's statistical ranking misreads short texts, so the threshold and `best()` are not used.
    matches = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8, or remove it")
    return str(match)


def split_passages(document: str, content: str) -> Iterator[Passage]:
    """Yield each paragraph with the Markdown heading that precedes it.

    Args:
        document: The file's path, relative to the document directory.
        content: The file's text.
    """
    heading = ""
    for block in re.split(r"\n\s*\n|^(#+ .*)", "\n".join(content.splitlines()), flags=re.MULTILINE):
        if block and re.match("#+ ", block):
            heading = block.strip("# ")
        elif block and (text := " ".join(block.split())):
            yield Passage(document=document, heading=heading, text=text)


def tokenize_texts(texts: list[str]) -> list[list[str]]:
    """Return the stemmed terms of each text, without stop words.

    Args:
        texts: English texts.
    """
    terms: list[list[str]] = bm25s.tokenize(
        texts, stopwords="en_plus", stemmer=Stemmer("english"), return_ids=False, show_progress=False
    )
    return terms
