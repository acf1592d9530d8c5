"""The report: one HTML file that needs no other, and its figure as PNG and SVG."""

from html import escape
from pathlib import Path
from typing import Any

from linreg.bench.layout import Table
from linreg.bench.results import Location, Results, load
from linreg.bench.tables import remarks, tables

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: 0; }
h2 { font-size: 1.05rem; margin: 2.2rem 0 0.5rem; }
p, dt { color: #555; }
figure { margin: 1.5rem 0; }
figure svg { width: 100%; max-width: 62rem; height: auto; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.87rem; font-variant-numeric: tabular-nums;
        border-block: 2px solid #1a1a1a; }
th { border-bottom: 1px solid #1a1a1a; }
th, td { padding: 0.2rem 0.6rem; text-align: left; white-space: nowrap; }
td:first-child { white-space: normal; min-width: 6rem; }
tbody tr:nth-child(even) { background: #f5f5f5; }
.number { text-align: right; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0.2rem 1.2rem; }
dd { margin: 0; }
dd, li { overflow-wrap: anywhere; }
"""


def report(results: Results | Location, folder: Location | None = None) -> Path:
    """Write report.html and the figure, by default beside the results. Returns the page's path."""
    from matplotlib import rc_context

    from linreg.bench import figures

    results = results if isinstance(results, Results) else load(results)
    where = results.folder if folder is None else Path(folder)
    if where is None:
        raise ValueError("these results were not saved to a folder; name one for the report")
    where.mkdir(parents=True, exist_ok=True)
    title = escape(f"linreg-bench {results.suite}")
    machine = "{processor}, {cores} cores · {started}".format(**results.environment)
    parts = [f"<h1>{title}</h1>", f"<p>{escape(machine)}</p>"]
    figure = figures.draw(results)
    if figure is not None:
        stem = where / Path(results.suite).name
        with rc_context(figures.STYLE):
            figure.savefig(stem.with_suffix(".png"))
            figure.set_layout_engine("none")  # laid out once already
            figure.savefig(stem.with_suffix(".svg"))
        drawing = stem.with_suffix(".svg").read_text(encoding="utf-8")
        parts.append(f"<figure>{drawing[drawing.index('<svg') :]}</figure>")
    parts += map(_table, tables(results))
    items = "".join(f"<li>{escape(line)}</li>" for line in remarks(results))
    parts += [f"<h2>Remarks</h2><ul>{items}</ul>", "<h2>Settings and machine</h2>"]
    parts.append(_definitions({**results.settings, **results.environment}))
    page = where / "report.html"
    page.write_text(
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n",
        encoding="utf-8",
    )
    return page


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        kinds = (' class="number"' * numeric for numeric in table.numeric)
        pairs = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(cell)}</{tag}>' for kind, cell in pairs)}</tr>"

    body = "\n".join(line("td", row) for row in table.cells)
    return (
        f'<h2>{escape(table.title)}</h2><div class="scroll"><table>'
        f"<thead>{line('th', list(table.headings))}</thead><tbody>{body}</tbody></table></div>"
        f"<p>{escape(table.note)}</p>"
    )


def _definitions(facts: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name} {part}" for name, part in value.items() if part is not None)
        return str(value)

    given = {name: text(value) for name, value in facts.items() if value not in (None, {})}
    pairs = (f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in given.items())
    return f"<dl>{''.join(pairs)}</dl>"
