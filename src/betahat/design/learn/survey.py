"""The first passes over the data: count the rows, and answer what the formula needs to learn."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import starmap
from typing import Any, TypeAlias

from betahat import engine
from betahat.design.census import NO_ROWS, Census, Checked, take_census, usable
from betahat.design.expressions import State, stateful_calls
from betahat.design.learn.levels import learn_call
from betahat.design.missing.complete_cases import Completeness, Restricted
from betahat.design.roles import Roles, amount
from betahat.engine.passes import survey_rows
from betahat.formula import Call
from betahat.sources.batch import Batch
from betahat.sources.table import Table

# A learner is a generator. It yields a "question", which is a function of a batch and its counts,
# is sent the merged results of a pass with it, and in the end returns what it learned.
Learners: TypeAlias = Mapping[Any, Generator[Any, Any, Any]]
_Found: TypeAlias = tuple[Census, tuple[Any, ...] | None]


@dataclass(frozen=True, eq=False)
class Survey:
    """What the first pass found."""

    census: Census
    table: Table  # the usable rows only
    learned: dict[Any, Any]


def survey(
    table: Table,
    names: Sequence[str],
    checked: Checked,
    roles: Roles,
    learners: Learners,
    whole_counts: bool = True,
    size: int | None = None,
    rule: Completeness | None = None,
) -> Survey:
    """Take the census of the columns `names`, and run `learners` on the rows it leaves.

    `rule` says which rows are usable; by default, those with a value in all of `names`.
    """
    rule = rule or Completeness.of((), {}, names)
    questions, learned = _advance(learners, dict.fromkeys(learners))
    ask = _asker(questions, roles)

    def answer(census: Census, batch: Batch) -> _Found:
        return census, ask(batch) if len(batch) else None

    def look(batch: Batch) -> _Found:
        counted = take_census(batch, names, checked, roles, whole_counts, rule)
        return reduce(engine.merge, starmap(answer, counted))

    found = engine.reduce(table, look, size or survey_rows(table))
    census, answers = found or (NO_ROWS, None)
    census.require_rows(table.notes)
    assert answers is not None
    if census.n_dropped or census.n_unweighted:
        causes = rule.only(census.missing)
        amounts = tuple(roles.weight_columns().values()) if census.n_unweighted else ()
        table = table.where(lambda batch: causes.usable(batch) & usable(batch, (), amounts))
    learned |= run_learners(table, roles, learners, dict(zip(questions, answers, strict=True)))
    return Survey(census, table, learned)


def run_learners(
    table: Table, roles: Roles, learners: Learners, answers: Mapping[Any, Any] | None = None
) -> dict[Any, Any]:
    """Run learners to the end, putting all their questions to each pass, if there are rows."""
    questions, learned = _advance(learners, dict.fromkeys(learners) if answers is None else answers)
    while questions:
        replies = engine.reduce(table, _asker(questions, roles), survey_rows(table))
        if replies is None:
            break
        questions, finished = _advance(learners, dict(zip(questions, replies, strict=True)))
        learned |= finished
    return learned


def learn_calls(
    rounds: Sequence[Sequence[Call]], state: State, table: Table, roles: Roles
) -> State:
    """Add to `state` what some calls learn, in the rounds that `stateful_calls` gives."""
    for calls in rounds:
        learners = {call.source: learn_call(call, state, table.fields) for call in calls}
        state = {**state, **run_learners(table, roles, learners)}
    return state


def learn_rule(rule: Completeness, table: Table, roles: Roles) -> Completeness:
    """Learn whatever decides which rows are usable, as quantiles do when they are breaks."""
    if isinstance(table, Restricted):
        rule = rule.also(table.rule)
    if not (rounds := stateful_calls(rule.computed, known=rule.state)):
        return rule
    plain = rule.before_learning()
    table = survey(table, plain.required, Checked(), roles, {}, False, rule=plain).table
    return replace(rule, state=learn_calls(rounds, rule.state, table, roles))


def _advance(learners: Learners, answers: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...]:
    """Send learners their answers; return the next questions, and what the finished learned."""
    questions, learned = {}, {}
    for key, answer in answers.items():
        try:
            questions[key] = learners[key].send(answer)
        except StopIteration as finished:
            learned[key] = finished.value
    return questions, learned


def _asker(questions: Mapping[Any, Any], roles: Roles) -> Callable[[Batch], tuple[Any, ...]]:
    asked = tuple(questions.values())

    def ask(batch: Batch) -> tuple[Any, ...]:
        counts = amount(batch, roles.counts)
        return tuple(question(batch, counts) for question in asked)

    return ask
