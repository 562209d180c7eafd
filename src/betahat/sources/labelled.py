"""Whether codes that have value labels are categories, or numbers with a few special values."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from betahat.levels import label_text

Code: TypeAlias = float | str

_NO_ANSWER = re.compile(
    r"(?i)refus|declin|missing|unknown|unsure|skipped|inapplicable|prefer not"
    r"|(?:don.?t|do not|does not|can.?t|cannot) (?:know|say|apply|choose|remember)"
    r"|\bno (?:answer|response|data|opinion)|^(?:dk|na|n/a|iap|niu)\b"
    r"|\bnot (?:applicable|asked|answered|ascertained|available|known|reported|stated|sure|in univ)"
)
_NINES = re.compile(r"9+[6-9]")


@dataclass(frozen=True)
class Coding:
    """How to read a column of codes."""

    levels: Mapping[Code, str] | None  # in the order of the codes; None for numbers
    missing: Mapping[Code, str] = field(default_factory=dict)  # with their labels


def coding_of(
    labels: Mapping[Code, str],
    seen: Collection[Code],
    as_levels: bool | None,
    missing: Collection[Code] | None,
) -> Coding:
    """Choose a reading from the codes `seen`, unless `as_levels` and `missing` settle it.

    Codes are categories if more of those in use have a label than lack one. A labelled code such
    as 99 for "Refused" does not count, and among numbers it is missing.
    """
    stated = {code: labels.get(code, "") for code in missing or ()}
    bare = [code for code in seen if code not in labels and code not in stated]
    values = [code for code in bare if not isinstance(code, str)]
    span = min(values, default=0), max(values, default=0)
    special = {code: text for code, text in labels.items() if _is_no_answer(code, labels, span)}
    if as_levels is None:
        named = [code for code in seen if code in labels and code not in special]
        as_levels = len(named) > len(bare) or not bare
    if as_levels:
        codes = sorted({*labels, *bare}.difference(stated))
        return Coding({code: labels.get(code) or label_text(code) for code in codes}, stated)
    if missing is None:
        return Coding(None, {code: text for code, text in special.items() if code in seen})
    return Coding(None, stated)


def _is_no_answer(code: Code, labels: Mapping[Code, str], span: tuple[float, float]) -> bool:
    """Whether a code stands for no value: by its label, or as -1 and 99 do beyond the values."""
    if _NO_ANSWER.search(labels[code]):
        return True
    if isinstance(code, str) or re.search(r"\d", labels[code]):  # as in "99 or older"
        return False
    if code < 0:
        return span[0] >= 0 and -code not in labels  # which would be the other end of a scale
    return bool(_NINES.fullmatch(label_text(code))) and code > span[1] + 1
