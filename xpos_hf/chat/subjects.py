"""Classifying a chat message as a new question, a follow-up to the previous turn, or a request for an overview.

The word lists are English. In another language, only a very short message counts as a follow-up.
"""

import regex

from .word_search import UNSPACED, terms_in


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REFERRING = _words("he she it they him her them his hers its their theirs that those these there then else")

# Words that only ask or point, and so say nothing of where to look.
NOT_WORTH_A_SEARCH = _REFERRING | _words(
    "a an the this here i me my we us our you your who whom whose what which when where why how "
    "am is are was were be been being do does did have has had will would shall should can could may might must "
    "s t d ll re ve m don doesn didn isn wasn aren weren and or but so if as than not no yes ok okay "
    "of to in on at by for from with about into any some all more very too also just please tell say said says give"
)
_ABOUT_THE_REPLY = _words(
    "sure certain really right correct true mean means explain elaborate expand continue go again repeat know think "
    "come thanks thank hello hi hmm wow exactly happen happens happened next simpler simply shorter briefly wrong "
    "check double show prove"
)

# After a reply these ask about it. In a first message they are worth a search.
_OF_A_REPLY = _words("source answer evidence quote example detail details exact words one")

_SUMMARY = regex.compile(
    r"(?i)\b(summar[iy]\w*|overview|gist|outline|tl;?dr|sum( \w+)? up|(main|key) (point|idea)s?)\b"
)
_TEXTS = _words("this document documents book text texts file files story novel paper article pdf everything")
_OF_A_SUMMARY = _words("write brief short few one two three sentence sentences paragraph bullet points whole")
_EMPTY = NOT_WORTH_A_SEARCH | _ABOUT_THE_REPLY | _OF_A_REPLY

# The maximum number of new words in a follow-up, and in one that refers back with a word such as "it".
_NEW_WORDS = 2
_NEW_WORDS_BESIDE_A_PRONOUN = 3

# A longer message is about something of its own.
_LONGEST_FOLLOW_UP = 300
_STEM = 5


def is_empty(message: str, is_first: bool = False) -> bool:
    """Whether a message has no word that is worth searching for, like "Why?" or "Summarise this"."""
    if len(message) > _LONGEST_FOLLOW_UP:
        return False
    words = set(terms_in(_SUMMARY.sub(" ", message)))
    if _SUMMARY.search(message) or "about" in words:
        words -= _TEXTS | _OF_A_SUMMARY
    return words <= (_EMPTY - _OF_A_REPLY if is_first else _EMPTY)


def asks_for_an_overview(message: str) -> bool:
    words = set(terms_in(message)) if is_empty(message) else set()
    names_the_whole = _SUMMARY.search(message) or ("about" in words and words & _TEXTS)
    return bool(words and names_the_whole) and "that" not in words


def refers_back(message: str) -> bool:
    words = terms_in(message)
    return bool(set(words) & _REFERRING) or words[:1] in (["and"], ["but"], ["so"]) or words[1:2] == ["about"]


def is_follow_up(message: str, turn_before: str) -> bool:
    """Whether a message continues the previous subject. `turn_before` is the previous message and its reply."""
    if len(message) > _LONGEST_FOLLOW_UP or asks_for_an_overview(message):
        return False
    known = {word[:_STEM] for word in terms_in(turn_before)}

    def new_words(text: str) -> list[str]:
        return [word for word in terms_in(text) if word not in _EMPTY and word[:_STEM] not in known]

    count = sum(0.5 if regex.match(UNSPACED, word) else 1 for word in new_words(message))
    if refers_back(message):
        return count <= _NEW_WORDS_BESIDE_A_PRONOUN
    names = regex.findall(r"(?<=\w\W+)\p{Lu}\w+|\w+_\w+", message)
    shares_words = any(word not in _EMPTY and word[:_STEM] in known for word in terms_in(message))
    is_terse = len(message.split()) <= 3  # As "Pourquoi donc ?".
    return is_empty(message) or (count <= _NEW_WORDS and (shares_words or is_terse) and not new_words(" ".join(names)))
