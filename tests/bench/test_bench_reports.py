"""Tables, figures and the page, from results whose numbers are chosen."""

from html.parser import HTMLParser

import pytest

from linreg import bench
from linreg.bench import analysis
from linreg.bench.tables import remarks, tables

HOSTILE = "_<script>alert(1)</script> | [bold]$x^$ &amp;"
CEILINGS = {"gb_per_s": 10, "gflop_per_s_float64": 100, "gflop_per_s_float32": 200}
PROBLEM = bench.Synthetic(rows=1_000_000, columns=10).facts()


def row(entrant, seconds, **fields):
    return {
        "case": "rows 1", "backend": "numpy", "entrant": entrant, "peer": False, "work": 1,
        **PROBLEM, "status": "ok", "seconds": seconds, "seconds_low": seconds,
        "seconds_high": seconds, "repeats": 1, "compile_seconds": 0.0, "error": 1e-9, "steps": 4,
        "passes": 2, "form": None, "peak_bytes": 10**6, "target": 2,
        "curve": {"steps": [4], "passes": [2], "seconds": [seconds], "error": [1e-9]}, **fields,
    }  # fmt: skip


def results(suite, *rows, **settings):
    settings = {"problem": PROBLEM, "accuracy": 1e-6, "budget": 2, "over": "rows", **settings}
    machine = {"processor": "Abacus", "cores": 1, "started": "today"}
    devices = {each["backend"]: {"on_gpu": False, **CEILINGS} for each in rows}
    return bench.Results(suite, settings, machine, devices, rows=list(rows))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("suite", ["convergence", "sweep", "accuracy", "peers"])
def test_page_is_self_contained_and_names_stay_text(tmp_path, capsys, suite):
    crashed = {**row("lost", 1), "status": "crashed", "detail": HOSTILE}
    for measured in ("seconds", "error", "curve"):
        del crashed[measured]
    run = results(suite, row("linreg", 0.1, form="data"), row(HOSTILE, 0.3, peer=True), crashed)
    page = Page(bench.report(run, tmp_path))
    assert "svg" in page.tags
    assert "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert sum(HOSTILE in text for text in page.texts) >= 3  # figure, table and remark
    assert (tmp_path / f"{suite}.png").read_bytes().startswith(b"\x89PNG")
    table = tables(run)[0]
    table.print()
    assert HOSTILE in capsys.readouterr().out
    assert r"\_\<script\>alert(1)\</script\> \| \[bold\]" in table.to_markdown()


def test_ratio_is_to_the_fastest_peer_and_the_target_to_its_rival():
    run = results(
        "peers",
        row("linreg", 0.016, target=4, rival="slow"),
        row("slow", 0.08, peer=True),
        row("fast", 0.024, peer=True),
    )
    (line,) = tables(run)[0].rows
    assert (line["Ours"], line["Fastest peer"], line["Ratio"]) == ("16.0 ms", "fast", "1.50×")
    assert line["Target"] == "4× slow: met (5.00×)"
    assert line["Ceiling"] == "50%"  # 80 MB at 10 GB/s is 8 ms


@pytest.mark.parametrize(
    ("ours", "peers", "verdict"),
    [
        (row("linreg", 1), [row("peer", 1.99, peer=True)], "missed"),
        (row("linreg", 1, status="not converged"), [row("peer", 9, peer=True)], "missed"),
        (row("linreg", 1), [], "not judged"),
        (row("linreg", 10, work=100), [row("peer", 2, peer=True, work=10)], "met"),
    ],
)
def test_verdicts(ours, peers, verdict):
    assert tables(results("peers", ours, *peers))[0].rows[0]["Target"] == f"2×: {verdict}"


def test_crossover_is_where_the_lines_meet():
    steady = [row("auto", 0.01, backend="jax", rows=rows) for rows in (100, 10_000, 10**6)]
    growing = [row("auto", rows * 1e-5, rows=rows) for rows in (100, 10_000, 10**6)]
    (found,) = analysis.crossovers(results("sweep", *growing, *steady))
    assert found == ("auto", "jax", "numpy", (100, 10_000), pytest.approx(1000))
    assert "No backend overtakes" in remarks(results("sweep", *growing[1:], *steady[1:]))[-1]


def test_two_runs_are_compared_entrant_by_entrant():
    before = results("convergence", row("cg", 0.4), row("gd", 2, status="not reached"))
    after = results("convergence", row("cg", 0.1), row("gd", 1), row("qr", 1), budget=5)
    table = bench.compare(before, after)
    assert [cells[2:6] for cells in table.cells] == [
        ["cg", "400 ms", "100 ms", "4.00×"],
        ["gd", "not reached", "1.00 s", ""],
        ["qr", "absent", "1.00 s", ""],
    ]
    assert table.note == "The runs differ in budget (2, then 5)."


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1]", "not a result"), ("{", "not a result"), ('{"format_version": 9}', "version 9")],
)
def test_other_files_are_not_loaded(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        bench.load(tmp_path)
