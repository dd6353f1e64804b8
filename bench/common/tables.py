"""Lays out tables, as plain text for a terminal or as Markdown for the docs."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def printable(text: str) -> str:
    """Escapes control characters, so that a workload or a reply cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def text_table(rows: Sequence[Sequence[str]], num_label_columns: int = 1) -> list[str]:
    """Returns the lines of a table. The first columns hold labels and are aligned left; the rest are aligned right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < num_label_columns else padding + cell

    return ["  ".join(pad(column, cell) for column, cell in enumerate(row)) for row in rows]


def print_markdown_header(titles: Sequence[str]) -> None:
    print_markdown_row(titles)
    print("|---" * len(titles) + "|", flush=True)


def print_markdown_row(cells: Iterable[object]) -> None:
    """Prints one row at once, as the next may take minutes to measure."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
