"""Decides whether a question is a journaled one in other words.

The texts alone cannot show that: "Pay ada?" and "Pay bob?" are more alike than most rewordings. The source shows
which part of a text is wording and which is data, and only the wording may differ.
"""

import re
from collections.abc import Iterable, Sequence

from depute.engine.log.events import JournalEntry, QuestionWording
from depute.protocol.base import hash_text
from depute.skills.call_sites import TextTemplate, find_templates

_MIN_FORMAT_1_SIMILARITY = 0.5
"""From this similarity on, a question that a format 1 task has not asked may be the reworded one."""
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_NEGATION = re.compile(r"\b(?:not|never|cannot|without)\b|n['\u2019]t\b", re.IGNORECASE)


class QuestionText:
    """The `text` of a question, and the one of the source's `templates` that produced it, if any."""

    __slots__ = ("_templates", "text")

    def __init__(self, text: str, templates: Sequence[TextTemplate]) -> None:
        self.text, self._templates = text, templates

    def build_wording(self) -> QuestionWording | None:
        """Return what the journal keeps for a later comparison, or None if the text is no literal or f-string."""
        return next(map(self._describe_template, find_templates(self._templates, self.text)), None)

    def matches_entry(self, entry: JournalEntry, journal: Iterable[JournalEntry]) -> bool:
        """Whether `entry`, which is at this question's position in `journal`, was recorded for this question."""
        if entry.step.kind != "ask":
            return False
        if entry.step.name == self.text:
            return True
        if _changes_meaning(entry.step.name, self.text) or not (
            templates := find_templates(self._templates, self.text)
        ):
            return False
        if entry.wording:
            # Several functions may ask with the same template.
            equal_templates = (template for template in templates if template.literals == templates[0].literals)
            return any(self._rewords(template, entry.wording, entry.step.name) for template in equal_templates)
        asked_texts = {other.step.name for other in journal if other.step.kind == "ask"}
        return self._rewords_text(templates[0], entry.step.name, asked_texts)

    def _list_siblings(self, template: TextTemplate) -> list[TextTemplate]:
        return [other for other in self._templates if other.function == template.function]

    def _describe_template(self, template: TextTemplate) -> QuestionWording:
        digests = (hash_text(value)[:16] for value in template.extract_values(self.text) or ())
        siblings = [sibling.digest for sibling in self._list_siblings(template)]
        return QuestionWording(
            template.function, siblings, template.digest, dict(zip(template.expressions, digests, strict=True))
        )

    def _rewords(self, template: TextTemplate, old: QuestionWording, old_text: str) -> bool:
        new = self._describe_template(template)
        is_replacement = (
            (old.function, len(old.templates)) == (new.function, len(new.templates))
            and old.template not in new.templates
            and new.template not in old.templates
            and (old.template, new.template) in zip(old.templates, new.templates, strict=True)
        )
        has_same_names = old.values.keys() == new.values.keys()
        has_same_values = (
            old.values == new.values if has_same_names else [*old.values.values()] == [*new.values.values()]
        )
        rivals = (sibling for sibling in self._list_siblings(template) if sibling.digest not in old.templates)
        return is_replacement and has_same_values and not _has_closer_template(template, rivals, old_text, 0)

    def _rewords_text(self, template: TextTemplate, old_text: str, asked_texts: set[str]) -> bool:
        """For an entry that has only its text, as in format 1."""
        values = template.extract_values(self.text) or []

        def is_candidate(text: str) -> bool:
            return _contains_values(text, values) and not find_templates(self._templates, text)

        if not is_candidate(old_text):
            return False
        similarity = _compute_similarity(old_text, self.text)
        for other_text in asked_texts - {old_text}:
            if 0 < _compute_similarity(other_text, self.text) >= similarity and is_candidate(other_text):
                return False
        return not _has_closer_template(template, self._list_siblings(template), old_text, _MIN_FORMAT_1_SIMILARITY)


def _changes_meaning(old_text: str, new_text: str) -> bool:
    """Whether `new_text` has a number that `old_text` lacks, or only one of them has an English negation."""
    has_new_number = not set(_NUMBER.findall(new_text)) <= set(_NUMBER.findall(old_text))
    return has_new_number or bool(_NEGATION.search(old_text)) != bool(_NEGATION.search(new_text))


def _has_closer_template(
    template: TextTemplate, rivals: Iterable[TextTemplate], old_text: str, min_similarity: float
) -> bool:
    own, *others = (_compute_similarity(" ".join(item.literals), old_text) for item in (template, *rivals))
    return any(own < other >= min_similarity for other in others)


def _compute_similarity(first: str, second: str) -> float:
    """Return the Jaccard index of the words in the two texts."""
    first_words, second_words = (set(re.findall(r"\w+", text.lower())) for text in (first, second))
    return len(first_words & second_words) / (len(first_words | second_words) or 1)


def _contains_values(text: str, values: Iterable[str]) -> bool:
    """Whether `values` occur in `text` in order, and none as part of a longer word, number or address."""
    index = 0
    for value in values:
        pattern = re.compile(rf"(?<![\w-])(?<!\w[.,@]){re.escape(value)}(?![.,@-]?\w)")
        if not (value and (match := pattern.search(text, index))):
            return False
        index = match.end()
    return True
