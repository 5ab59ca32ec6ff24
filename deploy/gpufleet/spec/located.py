"""Maps and lists that remember where each of their entries was written."""

from typing import Any

from gpufleet.spec.problems import FieldPath, Position, Problem, problem_at


class Map(dict[str, Any]):
    def __init__(self, position: Position) -> None:
        super().__init__()
        self.position = position
        self.positions: dict[str, Position] = {}
        # How unquoted scalars were typed: 1.10 and 0755 mean more to an engine than their numbers.
        self.spellings: dict[str, str] = {}

    def put(self, key: str, value: Any, position: Position) -> None:
        self[key] = value
        self.positions[key] = position

    def section(self, key: str) -> "Map":
        """The map under a key. Anything else there reads as empty, and is the schema's to report."""
        value = self.get(key)
        return value if isinstance(value, Map) else Map(self.positions.get(key, self.position))

    def sections(self, key: str) -> list[tuple[int, "Map"]]:
        """The maps in the list under a key, with their indexes."""
        items = self.get(key)
        if not isinstance(items, list):
            return []
        return [(index, item) for index, item in enumerate(items) if isinstance(item, Map)]

    def locate(self, path: FieldPath) -> Position:
        """Where a field was written, or else the nearest field around it."""
        position: Position = self.position
        node: Any = self
        for part in path:
            try:
                position, node = node.positions[part], node[part]
            except (AttributeError, LookupError, TypeError):
                break
        return position

    def problem(self, path: FieldPath, message: str) -> Problem:
        return problem_at(self.locate(path), path, message)


class List(list[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.positions: list[Position] = []

    def add(self, value: Any, position: Position) -> None:
        self.append(value)
        self.positions.append(position)
