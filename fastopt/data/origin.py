"""What a matrix says of its columns beyond their number, which can match a model's while the columns do not."""

from typing import Any, NamedTuple

import scipy.sparse as sp


def guessed_base(X: Any) -> int | None:
    """The index base that X was read with, if nothing but its own file said so."""
    return getattr(X, "guessed_index_base", None) if sp.issparse(X) else None


class Origin(NamedTuple):
    """Where a model's training matrix came from."""

    index_base: int | None = None  # of the LIBSVM file, if it came straight from one
    names: tuple[str, ...] = ()  # of a data frame's columns

    @classmethod
    def of(cls, X: Any) -> "Origin":
        if sp.issparse(X):
            return cls(getattr(X, "index_base", None))
        names = tuple(getattr(X, "columns", ()))
        return cls(None, names if all(isinstance(name, str) for name in names) else ())

    def check(self, X: Any) -> None:
        """Refuse a guess at another base, or the same names in another order."""
        if self.index_base is not None and (guess := guessed_base(X)) not in (None, self.index_base):
            raise ValueError(
                f"the data's index base was guessed to be {guess}, but the model has the base {self.index_base}, so "
                "its columns may be shifted; read or convert it with the training data's (index_base, or --index-base)"
            )
        if self.names and (names := Origin.of(X).names) != self.names and sorted(names) == sorted(self.names):
            j = next(j for j, name in enumerate(names) if name != self.names[j])
            raise ValueError(
                f"X has the model's columns in another order: column {j} is {names[j]!r}, not {self.names[j]!r}"
            )
