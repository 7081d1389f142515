"""Recognizes, by its English verb, a need that asks for an effect, so that no lookup is chosen for it."""

import re
from dataclasses import dataclass

from depute.ranking.document import ToolDocument
from depute.ranking.lexical import stem_tokens


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EFFECT_VERBS = _split_words("""
    pay repay refund reimburse charge bill invoice transfer wire remit deposit withdraw donate buy purchase sell order
    book reserve rebook reschedule schedule cancel renew subscribe unsubscribe enroll register send resend email mail
    forward reply notify invite post publish tweet upload submit ship dispatch delete erase purge wipe destroy archive
    approve reject deny grant revoke ban suspend hire deploy redeploy install uninstall restart reboot terminate kill
    shut enable disable activate deactivate lock unlock void upgrade downgrade promote demote dismiss onboard offboard
    provision deprovision decommission authorize reinstate reactivate unblock unpublish unassign reassign reorder
    restock refuel recharge disburse escalate acknowledge snooze mute unmute postpone lend borrow retire evict
""")
"""No pure skill can do these."""
_CHANGE_VERBS = _split_words("""
    create make add insert append write save store record put set update change edit modify amend rename move copy
    remove drop clear reset restore replace assign mark close reopen open merge push commit start stop pause resume
    turn switch increase decrease raise lower extend file issue place share block freeze settle apply end abort
    swap exchange adjust configure attach detach link unlink tag label flag pin sync migrate import rotate scale revert
    undo overwrite discard accept decline sign resolve fix repair reduce waive allocate release unfreeze unset toggle
    empty flush rent
""")
"""These can also name a computation, as in "add business days", so they exclude only lookups."""
_LOOKUP_VERBS = _split_words("""
    get list search find look lookup show read fetch query check describe retrieve view count tell report return
""")
_COMPUTE_VERBS = _split_words("calculate compute convert estimate work generate build draft translate summarize")
_QUESTION_WORDS = _split_words("what which who whose when where why how is are was were do does did has have")
_LOOKUP_OPENINGS = _LOOKUP_VERBS | _COMPUTE_VERBS | _QUESTION_WORDS
_LOOKUP_NOUNS = _split_words("status balance history info details report total list search lookup count")
_DETERMINERS = _split_words("a an the this that these those my our your his her their it them him all some every")
_VERB_BY_NOUN = {
    "payment": "pay",
    "booking": "book",
    "reservation": "reserve",
    "donation": "donate",
    "withdrawal": "withdraw",
    "appointment": "book",
    **{noun: noun for noun in ("transfer", "refund", "purchase", "deposit", "order")},
}
"""As in "make a payment" and "place an order"."""
_SUPPORT_VERBS = _split_words("make place issue process initiate perform execute arrange request give do")
"""Their object names the action."""
_REPORT_NOUNS = _LOOKUP_NOUNS | _split_words("plan chart summary policy estimate quote amount number")
_VERB_BY_PHRASE = {
    **dict.fromkeys(("take away", "take down", "get rid"), "remove"),
    **dict.fromkeys(("give him", "give her", "give them"), "assign"),
    "call off": "cancel",
    "roll back": "revert",
    "top up": "recharge",
    "spin up": "provision",
    "tear down": "destroy",
}
_COMPUTATION_BY_VERB = {"order": "sort", "delete": "remove", "erase": "remove"}
"""The synonym with which a pure skill describes the same computation."""
_COMMON_NOUNS = _split_words("book order invoice bill post file record email schedule link tag label flag release")
_NOUN_MODIFIERS = _split_words("with by about named titled number id")
_VERB_BY_STEM = dict(zip(stem_tokens(_VERBS := sorted(_EFFECT_VERBS | _CHANGE_VERBS)), _VERBS, strict=True))
_IRREGULAR_PARTICIPLES = {"paid": "pay", "sent": "send", "sold": "sell", "bought": "buy", "frozen": "freeze"}

_PREAMBLE = re.compile(
    r"""(?: (?: please | kindly | now | just | also | hi | hello | hey | let['\u2019]?s | go\ ahead\ and
              | urgently | immediately | quickly | permanently | (?:try|need|is\ it\ possible)\ to
              | (?:can|could|shall)\ we | (?:i|we|you)\ (?:should|must)
              | (?:can|could|would|will)\ you | help\ (?:me|us)(?:\ to)?
              | (?:i|we)(?:['\u2019]d|\ would)?\ (?:want|need|like|have|wish)(?:\ you)?\ to ) \b [\s,]* )*""",
    re.IGNORECASE | re.VERBOSE,
)
# "I need a refund" is parsed as "request a refund".
_NOUN_REQUEST = re.compile(r"\A(?:i|we)(?:['\u2019]d|\ would)? (?:want|need|like)(?= an? )", re.IGNORECASE)
# As in "the order should be canceled" and "get Ada's order canceled".
_PASSIVE_REQUEST = re.compile(
    r"""\b(?: should | must | (?:needs?|has|have)\ to )\ be\ (?P<modal>\w+)
      | \A(?: get | have | (?:i|we)\ (?:need|want) )\ (?: the | this | my | our | \w+['\u2019]s )
        \ (?P<object>\w+)\ (?P<causative>\w+)\W*\Z""",
    re.IGNORECASE | re.VERBOSE,
)
_GOAL = re.compile(r"(?:i|we|need)\b(?!.{0,15}\byou\b)", re.IGNORECASE)
_CLAUSE_BOUNDARY = re.compile(r"[.!?;:,]\s+|\n|\b(?<!ahead )(?:and|then)\s+", re.IGNORECASE)
_DESCRIPTION_PREAMBLE = re.compile(r"\s*(?:use (?:this |it )?(?:tool |skill )?(?:to )?|this \w+ )?", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
_MAX_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class _Action:
    verb: str
    next_word: str
    """In lower case. It is empty unless the two words could be a compound noun, such as "order status"."""


@dataclass(frozen=True, slots=True)
class Intent:
    """What the verbs of a need ask for."""

    actions: tuple[_Action, ...]
    """The verbs that may ask for an effect."""
    is_lookup: bool
    """Whether the need is a question, or only asks to read or compute something."""

    @classmethod
    def from_text(cls, text: str) -> Intent:
        """Parse the start of each clause of `text`."""
        requests: list[_Action] = []
        goals: list[_Action] = []
        is_first, has_lookup = True, False
        for clause in map(str.strip, _CLAUSE_BOUNDARY.split(text[:_MAX_CHARACTERS])):
            body = _NOUN_REQUEST.sub("request", _PREAMBLE.sub("", clause, count=1))
            if not (words := _WORD.findall(body)):
                continue
            if action := _parse_action(words, is_first=is_first):
                (goals if _GOAL.match(clause) else requests).append(action)
            elif action := _parse_passive_request(body, words[0].lower()):
                goals.append(action)
            else:
                has_lookup = has_lookup or words[0].lower() in _LOOKUP_OPENINGS
            is_first = False
        # In "I want to buy a laptop. Which is the lightest?", the goal only explains the lookup.
        actions = tuple(requests if has_lookup else [*requests, *goals])
        return cls(actions, has_lookup and not actions)

    def excludes_pure_skill(self, document: ToolDocument) -> bool:
        """Return whether the need asks for an effect that the pure skill in `document` does not claim to have."""
        return any(not _can_perform_action(document, action) for action in self.actions)


def is_lookup_skill(document: ToolDocument) -> bool:
    """Return whether a skill's name or the start of its description says that it reads data."""
    name_words = document.skill_name.split() or [""]
    opening = _WORD.findall(_DESCRIPTION_PREAMBLE.sub("", document.description[:200], count=1).lower()) or [""]
    return (
        name_words[0] in _LOOKUP_VERBS
        or name_words[-1] in _LOOKUP_NOUNS
        or not _LOOKUP_VERBS.isdisjoint((opening[0], opening[0].removesuffix("s"), opening[0].removesuffix("es")))
        or opening[0] in ("the", "whether", *_QUESTION_WORDS)
        or opening[:3] == ["when", "asked", "for"]
    )


def _parse_passive_request(clause: str, first_word: str) -> _Action | None:
    if not (match := _PASSIVE_REQUEST.search(clause.lower())) or match["object"] in _REPORT_NOUNS:
        return None
    if match["modal"] and first_word in _LOOKUP_OPENINGS:
        return None  # as in "which invoices must be paid"
    participle = match["modal"] or match["causative"]
    verb = _VERB_BY_STEM.get(*stem_tokens([participle])) if participle.endswith("ed") else None
    return _Action(verb, "") if (verb := _IRREGULAR_PARTICIPLES.get(participle, verb)) else None


def _find_verb_of_object(words: list[str]) -> str | None:
    """Return "pay" for "make a payment", where `words` are in lower case."""
    if words[0] not in _SUPPORT_VERBS or (words[0] in ("do", "give") and {"a", "an"}.isdisjoint(words[1:4])):
        return None
    for word, next_word in zip(words[1:5], [*words[2:], ""], strict=False):
        if word in ("of", "for", "about", "you", "i", "we") or not _REPORT_NOUNS.isdisjoint((word, next_word)):
            return None
        if verb := _VERB_BY_NOUN.get(word.removesuffix("s")):
            is_modifier = words[0] in ("give", "request") and next_word not in ("", "for", "of", "on", "to", "with")
            return None if is_modifier else verb  # as in "give me a purchase recommendation"
    return None


def _parse_action(words: list[str], *, is_first: bool) -> _Action | None:
    lower_words = [word.lower() for word in words]
    verb, next_word = lower_words[0], words[1] if len(words) > 1 else ""
    if implied_verb := _find_verb_of_object(lower_words) or _VERB_BY_PHRASE.get(" ".join(lower_words[:2])):
        return _Action(implied_verb, "")
    if verb == "give" and next_word.istitle() and next_word != "Me" and words[2:3] != ["s"]:
        return _Action("assign", "")  # as in "give Ada access", but not "give Ada's address"
    if verb in _COMMON_NOUNS and next_word in _NOUN_MODIFIERS:
        return None  # as in "book with ISBN 123"
    if is_first and verb in _COMMON_NOUNS and next_word.isdigit() and len(words) == 3:
        return _Action(verb, lower_words[2])  # as in "order 12 status", or "order 12 pizzas"
    if verb not in _EFFECT_VERBS and verb not in _CHANGE_VERBS:
        return None
    if next_word == "of" or (next_word == "for" and verb not in ("pay", "register", "apply")):
        return None  # a noun, as in "schedule for Monday"
    if not is_first and verb in ("put", "make", "write", "start"):
        return None  # an instruction about the answer, as in "put it in a table"
    if verb in ("send", "update") and next_word in ("me", "us"):
        return None
    if next_word in _DETERMINERS or next_word[:1].isupper() or next_word[:1].isdigit():
        return _Action(verb, "")
    # After "and" or a comma, such a word is usually the next noun of a list.
    return _Action(verb, next_word) if is_first else None


def _can_perform_action(document: ToolDocument, action: _Action) -> bool:
    verb, name_words = action.verb, document.skill_name.split() or [""]
    text = "\n".join([document.description, *document.examples]).lower()
    is_noun_in_name = verb in name_words and (action.next_word in name_words or action.next_word in _LOOKUP_NOUNS)
    if is_noun_in_name or (action.next_word and re.search(rf"\b{verb} {action.next_word}\b", text)):
        return True
    if verb in _EFFECT_VERBS and name_words[0] in _LOOKUP_VERBS:
        return False
    if _COMPUTATION_BY_VERB.get(verb) in (name_words[0], text.partition(" ")[0].removesuffix("s")):
        return True
    # The verb must begin a sentence or follow a word such as "to". Elsewhere it may be a noun: "look up an order".
    if re.search(rf"(?:\A\s*|[.!?,:]\s+|\b(?:to|and|or|can|you)\s+|\n(?=\w+ )){verb}(?:s|es)?\b", text):
        return True
    if is_lookup_skill(document):
        return False
    return verb in _CHANGE_VERBS or verb == name_words[0]
