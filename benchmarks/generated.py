"""Seeded problems that each hide something from the error estimate.

    python -m benchmarks.generated [first seed] [count] [processes]

A solve is judged off the grid: by `error` where eps must hold, and by `error_at` all over the box.
The command fails if a converged solve reports less than its true error. Each of the `SUITES` can
also be run alone.
"""

import sys

from . import faces, hiding, judging, laws, paired, tails, transport, unseen

SUITES = hiding, unseen, tails, paired, faces, transport, laws
KINDS = tuple(kind for suite in SUITES for kind in suite.KINDS)


def outcome(seed):
    kind = KINDS[seed % len(KINDS)]
    suite = next(x for x in SUITES if kind in x.KINDS)
    return suite.outcome.func([kind], seed)


if __name__ == "__main__":
    sys.exit(judging.main(KINDS, outcome, *map(int, sys.argv[1:])))
