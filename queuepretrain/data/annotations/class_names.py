"""Class names to indices."""

from collections.abc import Iterable

from queuepretrain.errors import UserError


class ClassNames:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact = {name: index for index, name in enumerate(self.names)}
        self._folded = {name.casefold(): index for index, name in enumerate(self.names)}
        if len(self._exact) < len(self.names):
            raise UserError(f"a class is listed twice in: {', '.join(self.names)[:300]}")

    def index(self, name: str, file: object) -> int:
        if name in self._exact:
            return self._exact[name]
        if name.casefold() in self._folded and len(self._folded) == len(self._exact):
            return self._folded[name.casefold()]
        raise UserError(f"{file}: unknown label '{name}'. The classes are: {', '.join(self.names)[:300]}")
