"""English stop words. The tokenizer splits at apostrophes and drops single letters, so neither is listed."""

_WORDS_BY_CLASS = {
    "determiners": "an the this that these those all any both each few more most no other own same some such",
    "first-person pronouns": "me my myself we our ours ourselves",
    "second-person pronouns": "you your yours yourself yourselves",
    "third-person pronouns": "he him his himself she her hers herself it its itself they them their theirs themselves",
    "interrogatives": "what which who whom when where why how",
    "auxiliary verbs": "am is are was were be been being have has had having do does did doing can should will",
    "negated auxiliary verbs": "ain aren isn wasn weren hasn haven hadn don doesn didn",
    "negated modal verbs": "couldn mightn mustn needn shan shouldn won wouldn",
    "other parts of contractions": "ll ma re ve",
    "spatial prepositions": "above at below between down from in into off on out over through to under up",
    "other prepositions": "about after against before by during for of until with",
    "conjunctions": "and as because but if nor or so than while",
    "adverbs": "again further here just not now once only then there too very",
    # As in "Use when asked..." and "Please get...".
    "request boilerplate": "use used using ask asked asks please need want would could like get give tell help",
    "quantifiers": "much many",
}

STOP_WORDS = frozenset(word for words in _WORDS_BY_CLASS.values() for word in words.split())
