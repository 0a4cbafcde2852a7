"""The expectation of one stage on a sparse or spectral basis."""

import equinox as eqx

from .._arrays import Array, Record, namespace
from .._representations.basis import Basis, Matrix, surpluses
from .landings import Held, Landings


class Scattered(Record):
    """Values to surpluses, and those to the mean over the landings: all by sparse matrices."""

    hierarchise: list[Matrix]
    readers: list[Matrix]  # One for each action, or one for all; or none if nothing moves.
    size: int = eqx.field(static=True)

    @staticmethod
    def of(landings: Landings, basis: Basis) -> "Scattered":
        xp, moves, readers = namespace(landings, basis), landings.moves, []
        # Weights that miss 1 by a rounding error would bias every one of many stages alike.
        weights = landings.weights.astype(float) / landings.weights.astype(float).sum()
        for k in range(max((x.shape[1] for x in moves.values()), default=0)):
            ends = (x + moves[i][:, k] if i in moves else x for i, x in enumerate(basis.nodes))
            readers.append(basis.reader(xp.stack(xp.broadcast_arrays(*ends), axis=-1), weights))
        return Scattered(basis.hierarchising(), readers, basis.size)

    def __call__(self, u: Held) -> Held:
        if not self.readers:
            return u
        found = surpluses(self.hierarchise, u.T[: self.size])
        if len(self.readers) == 1:
            return (self.readers[0] @ found).T
        columns: list[Array] = [found[:, k % len(u), None] for k in range(len(self.readers))]
        return namespace(u).hstack([x @ y for x, y in zip(self.readers, columns, strict=True)]).T
