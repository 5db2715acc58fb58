"""Order a batch's rows by their `@id` references, and find unknown IDs and cycles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from kgen.core.types import format_suggestion

MAX_SUGGESTION_CANDIDATES = 1_000


class Node(Protocol):
    line: int
    id: str | None
    referenced_ids: Sequence[str]


type ErrorCallback = Callable[[int, str], None]  # Receives a line number and a message.


def _iter_cycles(blocking_ids: dict[str, str]) -> Iterator[list[str]]:
    """Yield each cycle once. `blocking_ids` maps a row's ID to the one that it waits for."""
    visited_ids: set[str] = set()
    for row_id in blocking_ids:
        path: list[str] = []
        while row_id in blocking_ids and row_id not in visited_ids:
            visited_ids.add(row_id)
            path.append(row_id)
            row_id = blocking_ids[row_id]
        if row_id in path:
            yield path[path.index(row_id) :]


def _report_blocked_rows(
    blocked_rows: dict[str, list[Node]], lines: dict[str, int], on_error: ErrorCallback
) -> None:
    rows = sorted((row for rows in blocked_rows.values() for row in rows), key=lambda row: row.line)
    for row in rows:
        for row_id in row.referenced_ids:
            if row_id not in lines:
                hint = format_suggestion(row_id, list(lines)[:MAX_SUGGESTION_CANDIDATES])
                hint = hint if hint.endswith("?") else "give that id to the row that makes it"
                on_error(row.line, f"@{row_id}: no row has the id {row_id}; {hint}")
    blocking_ids = {
        row.id: row_id for row_id, rows in blocked_rows.items() for row in rows if row.id
    }
    for cycle in _iter_cycles(blocking_ids):
        start = cycle.index(min(cycle, key=lines.__getitem__))
        chain = " reads ".join(f"@{row_id}" for row_id in (*cycle[start:], *cycle[: start + 1]))
        on_error(lines[cycle[start]], f"the rows form a cycle: {chain}; remove one reference")


def sort_rows[N: Node](rows: Iterable[N], on_error: ErrorCallback) -> Iterator[N]:
    """Yield `rows` in topological order (Kahn's algorithm), and otherwise in their own order.

    Only rows that wait for a later one are kept in memory. An ID may repeat if no row refers to it.
    """
    lines: dict[str, int] = {}
    duplicate_lines: dict[str, int] = {}
    yielded_ids: set[str] = set()
    referenced_ids: set[str] = set()
    blocked_rows: dict[str, list[N]] = {}  # Keyed by the ID that they wait for.
    for new_row in rows:
        if new_row.id is not None:
            (duplicate_lines if new_row.id in lines else lines).setdefault(new_row.id, new_row.line)
        referenced_ids.update(new_row.referenced_ids)
        stack = [new_row]
        while stack:
            row = stack.pop()
            if missing_ids := [name for name in row.referenced_ids if name not in yielded_ids]:
                blocked_rows.setdefault(missing_ids[0], []).append(row)
                continue
            yield row
            if row.id is not None:
                yielded_ids.add(row.id)
                stack += reversed(blocked_rows.pop(row.id, ()))
    for row_id, line in duplicate_lines.items():
        if row_id in referenced_ids:
            on_error(line, f"line {lines[row_id]} also has the id {row_id}; give each its own")
    _report_blocked_rows(blocked_rows, lines, on_error)  # type: ignore[arg-type]
