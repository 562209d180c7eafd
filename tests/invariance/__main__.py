"""Run many random draws, and reduce each failure to the features that it needs.

In the folder tests:

python -m invariance --draws 20000 [--first SEED] [--without spark dask]
python -m invariance --table        rewrites the table of models against verbs
"""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from invariance import draws, probes, runs, verb_table
from support import local_spark

DRAWS_PER_TALLY = 100  # so that a run that is stopped has said how far it got


def failure(draw, folder, spark):
    """Return what is wrong with a draw, and whether both its runs were refused."""
    try:
        return None, runs.compare(draw, folder, spark) is not None
    except Exception as error:
        return f"{type(error).__name__}: {error}", False


def reduced(draw, message, folder, spark):
    """Put back each feature's plainest value, as long as the draw still fails."""
    for name in reversed(draws.FEATURES):
        simpler = draw._replace(**{name: getattr(draws.PLAIN, name)})
        is_worth_trying = simpler != draw and draws.is_possible(simpler)
        if is_worth_trying and (found := failure(simpler, folder, spark)[0]):
            draw, message = simpler, found
    return draw, message


def main(folder, spark):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--first", type=int, default=1000, help="the first draw's seed")
    parser.add_argument("--without", nargs="*", default=[], help="sources to pass over")
    parser.add_argument("--table", action="store_true")
    given = parser.parse_args()
    if given.table:
        return verb_table.write({row: probes.cells(row, folder) for row in probes.ROWS})

    outcomes, seen = Counter(), set()
    for seed in range(given.first, given.first + given.draws):
        if (draw := draws.at_random(seed)).source in given.without:
            continue
        message, is_refused = failure(draw, folder, spark)
        outcomes["failed" if message else "refused alike" if is_refused else "agreed"] += 1
        if outcomes.total() % DRAWS_PER_TALLY == 0:
            print(f"through seed {seed}: {dict(outcomes)}", flush=True)
        if message:
            draw, message = reduced(draw, message, folder, spark)
            if (kind := draw._replace(seed=0)) in seen:
                continue
            seen.add(kind)
            print(f"{draws.describe(draw)}\n    {' '.join(message.split())[:300]}", flush=True)
    print(dict(outcomes))
    return bool(outcomes["failed"])


with tempfile.TemporaryDirectory() as scratch, ExitStack() as started:
    sys.exit(main(Path(scratch), cache(lambda: started.enter_context(local_spark(scratch)))))
