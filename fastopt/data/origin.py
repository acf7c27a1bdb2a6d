"""What a matrix says of its columns beyond their number, which can match a model's while the columns do not."""

from typing import Any, NamedTuple


def _noted(X: Any, name: str) -> Any:
    """Not by `getattr`, since a frame's columns are its attributes."""
    return getattr(X, "__dict__", {}).get(name)


def guessed_base(X: Any) -> int | None:
    """The index base that X was read with, if nothing but its own file said so."""
    return _noted(X, "guessed_index_base")


class Origin(NamedTuple):
    """Where a model's training matrix came from."""

    index_base: int | None = None  # of the LIBSVM file, if it came straight from one
    names: tuple[str, ...] = ()  # of a data frame's columns

    @classmethod
    def of(cls, X: Any) -> "Origin":
        if isinstance(known := _noted(X, "origin"), Origin):
            return known
        names = tuple(getattr(X, "columns", ()))
        return cls(_noted(X, "index_base"), names if all(isinstance(name, str) for name in names) else ())

    def check(self, X: Any) -> None:
        """Refuse a guess at another base, or names other than the model's. Columns with no names go by position."""
        if self.index_base is not None and (guess := guessed_base(X)) not in (None, self.index_base):
            raise ValueError(
                f"the data's index base was guessed to be {guess}, but the model has the base {self.index_base}, so "
                "its columns may be shifted; read or convert it with the training data's (index_base, or --index-base)"
            )
        # Another number of columns has its own error.
        if self.names and (names := Origin.of(X).names) != self.names and len(names) == len(self.names):
            j = next(j for j, name in enumerate(names) if name != self.names[j])
            where = f"column {j} is {names[j]!r}, not {self.names[j]!r}"
            if sorted(names) == sorted(self.names):
                raise ValueError(f"X has the model's columns in another order: {where}")
            raise ValueError(f"X has other columns than the model: {where}; to match them by position, pass X.values")
