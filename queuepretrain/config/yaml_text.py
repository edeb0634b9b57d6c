"""YAML as users write it, within limits that a small file cannot use to exhaust the stack or the memory."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from queuepretrain.errors import UserError

MAX_DEPTH = 32
MAX_REPEATED_CHARACTERS = 100_000


def parse_yaml(text: str, source: object) -> Any:
    """Dicts, lists and text. `source` names it in messages."""
    check_yaml_limits(text, source)
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None


def limit_depth(depth: int, source: object) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"{source!s:.200} is nested more than {MAX_DEPTH} levels deep")


@dataclass
class _Extent:
    """Of a value, with its aliases written out."""

    anchor: str | None = None
    characters: int = 1
    depth: int = 0


def check_yaml_limits(text: str, source: object) -> None:
    """From the parser's events, so that nothing is built first. Other faults are left for whoever loads the text."""
    unclosed, anchored, repeated = [_Extent()], dict[str | None, _Extent](), 0
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.BaseLoader):
            match event:
                case yaml.CollectionStartEvent():
                    limit_depth(len(unclosed), source)
                    unclosed.append(_Extent(event.anchor))
                    continue
                case yaml.CollectionEndEvent():
                    value = unclosed.pop()
                case yaml.ScalarEvent():
                    value = _Extent(event.anchor, 1 + len(event.value))
                case yaml.AliasEvent():
                    if any(event.anchor == outer.anchor for outer in unclosed):
                        raise UserError(f"{source}: *{event.anchor} is inside the value that it repeats")
                    value = anchored.get(event.anchor, _Extent())
                    repeated += value.characters
                case _:
                    continue
            if repeated > MAX_REPEATED_CHARACTERS:
                raise UserError(f"{source}: its aliases repeat more than {MAX_REPEATED_CHARACTERS:,} characters")
            anchored[value.anchor] = value
            parent = unclosed[-1]
            parent.characters += value.characters
            parent.depth = max(parent.depth, value.depth + 1)
            limit_depth(value.depth, source)


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to type (YAML's own rules misread 1e-4 and 007); refuses repeats."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"'{key.value}' is set twice")
            seen.add(key.value)
        return mapping
