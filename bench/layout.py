"""A table of plain text, which the terminal, Markdown and the page each lay out in their way."""

import re
from dataclasses import dataclass

_TEXT_COLUMNS = frozenset(
    {"Work", "Backend", "Entrant", "Form", "Fastest peer", "Result", "Target", "Change"}
)


@dataclass(frozen=True)
class Table:
    """Each row maps headings to cells. A cell that a row lacks is empty."""

    title: str
    rows: list[dict[str, str]]
    headings: tuple[str, ...]
    note: str = ""
    page_only: bool = False

    @property
    def cells(self) -> list[list[str]]:
        return [[row.get(heading, "") for heading in self.headings] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [heading not in _TEXT_COLUMNS for heading in self.headings]

    def to_markdown(self) -> str:
        rules = ["---:" if numeric else "---" for numeric in self.numeric]
        head, *body = ([as_markdown(cell) for cell in row] for row in [self.headings, *self.cells])
        lines = "\n".join(f"| {' | '.join(row)} |" for row in [head, rules, *body])
        return f"### {as_markdown(self.title)}\n\n{lines}\n\n{as_markdown(self.note)}".rstrip()

    def print(self) -> None:
        from rich import box, table
        from rich.console import Console

        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for heading, numeric in zip(self.headings, self.numeric, strict=True):
            grid.add_column(heading, justify="right" if numeric else "left")
        for row in self.cells:
            grid.add_row(*row)
        # A table wider than the terminal keeps every digit.
        console = Console(markup=False, emoji=False, highlight=False, width=1000)
        console.print(f"\n{self.title}", style="bold")
        console.print(grid)
        if self.note:
            Console(markup=False, emoji=False, highlight=False).print(self.note, style="dim")


def as_markdown(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&$~]", r"\\\g<0>", " ".join(text.split()))


def three_digits(value: float) -> str:
    decimals = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
    unit, name = (1.0, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{three_digits(seconds / unit)} {name}"
