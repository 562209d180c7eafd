"""Some of the rows of a Dask or Spark frame, chosen where they live."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError
from betahat.sources.batch import Batch, Kind, concatenate
from betahat.sources.distributed.partitioned import Compute, Partitioned
from betahat.sources.table import Cluster, Keep, Parts, Rule, Table, table_of

_KEPT = "betahat_keeps_this_row"


class PartitionedSubset(Partitioned):
    """The rows of a frame that a rule keeps."""

    def __init__(self, base: Partitioned, rule: Rule) -> None:
        self._base, self._rule = base, rule
        self.names, self.untyped = base.names, base.untyped

    @property
    def whole(self) -> Partitioned:
        return self._base.whole if isinstance(self._base, PartitionedSubset) else self._base

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self._base.rules, self._rule)

    def in_fixed_order(self) -> Partitioned:
        base = self._base.in_fixed_order()
        return self if base is self._base else PartitionedSubset(base, self._rule)

    def template(self, columns: Mapping[str, str]) -> Any:
        return self.whole.template(columns)

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        kinds, tests = self._prepared
        table = self.whole.read({**{name: name for name in kinds}, **columns}, expect)
        assert isinstance(table.store, Cluster)
        run, kept = table.store.run, partial(_kept, tests, list(columns))

        def run_on_kept(work: Callable[[Iterable[Batch]], Any], merge: Any) -> Any:
            return run(lambda batches: work(kept(batches)), merge)

        fields = {name: table.fields[name] for name in columns}
        notes = (*table.notes, *(rule.note for rule in self.rules))
        return replace(table, fields=fields, store=Cluster(run_on_kept), notes=notes)

    def extend(
        self,
        columns: Mapping[str, str],
        expect: Mapping[str, Kind],
        compute: Compute,
        added: Mapping[str, type],
    ) -> Any:
        kinds, tests = self._prepared

        def compute_on_kept(table: Table) -> dict[str, Array]:
            assert isinstance(table.store, Parts)
            rows = concatenate([load() for load in table.store.loaders])
            values: dict[str, Array] = {name: np.full(len(rows), None) for name in added}
            values[_KEPT] = np.zeros(len(rows), bool)
            for batch in _kept(tests, columns, [rows]):
                places = batch.row_numbers() - rows.rows[0]
                fields = {name: table.fields[name] for name in columns}
                for name, own in compute(table_of(batch, fields)).items():
                    values[name][places] = own
                values[_KEPT][places] = True
            return values

        read = {**{name: name for name in kinds}, **columns}
        flagged = {**added, _KEPT: bool}
        frame = self.whole.extend(read, {**kinds, **expect}, compute_on_kept, flagged)
        return self.whole.only_flagged(frame, _KEPT)

    @cached_property
    def _prepared(self) -> tuple[dict[str, Kind], list[Keep]]:
        """The kinds of the columns that decide, and the test of each rule."""
        base, rule = self._base, self._rule
        kinds, tests = base._prepared if isinstance(base, PartitionedSubset) else ({}, [])
        with base.open(rule.uses) as opened:
            table, keep = rule.prepare(opened)
            assert isinstance(table.store, Cluster)
            if not table.store.run(
                lambda batches: any(keep(batch).any() for batch in batches),
                lambda left, right: left or right,
            ):
                raise DataError(rule.if_empty)
        return kinds | {name: field.kind for name, field in table.fields.items()}, [*tests, keep]


def _kept(
    tests: Sequence[Keep], names: Collection[str], batches: Iterable[Batch]
) -> Iterator[Batch]:
    """Yield the columns `names` of the rows that pass every test, where there are any."""
    for batch in batches:
        for keep in tests:
            batch = batch[keep(batch)] if len(batch) else batch
        if len(batch):
            yield Batch({name: batch.columns[name] for name in names}, batch.rows)
