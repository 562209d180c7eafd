"""How the readers of a model file say what is wrong with it. `load` makes that a refusal."""


class Damage(Exception):
    """What is wrong with a file's contents."""


class Misplaced(Damage):
    """Damage whose message begins with the fields that lead to it."""


def require(condition: object, problem: str) -> None:
    """Raise `Damage` unless the condition holds."""
    if not condition:
        raise Damage(problem)
