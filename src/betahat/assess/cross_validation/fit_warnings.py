"""Merge the warnings of many fits, across folds or across models."""

from collections.abc import Hashable, Mapping, Sequence

from betahat.base.errors import Alert


def merge_across_fits(warned: Sequence[Sequence[Alert]], n_fits: int) -> list[str]:
    """Give one example of each kind of warning, and count the fits."""
    kinds: dict[Hashable, list[str]] = {}
    for messages in warned:
        for kind, message in {m.kind: m for m in messages}.items():
            kinds.setdefault(kind, []).append(message)
    return [
        f"In {len(found):,} of {n_fits:,} fits{', for example' if len(set(found)) > 1 else ''}: "
        + found[0]
        for found in kinds.values()
    ]


def merge_across_models(warned: Mapping[str, Sequence[str]], n_models: int) -> list[str]:
    """Give each warning once, naming the models that it concerns unless it concerns all."""
    concerned: dict[str, list[str]] = {}
    for name, messages in warned.items():
        for message in messages:
            concerned.setdefault(message, []).append(name)
    return [
        message if len(names) == n_models else f"{', '.join(names)}: {message}"
        for message, names in concerned.items()
    ]


def failure_notes(failures: Mapping[str, str]) -> list[str]:
    """Say why each model could not be fitted."""
    return [f"{name} could not be fitted. {why}" for name, why in failures.items()]
