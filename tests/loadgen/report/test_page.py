import base64
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from loadgen.report.page import write_page
from loadgen.runs.capacity_results import DeploymentResult, LoadPoint
from loadgen.runs.folder import RecordedRun, SearchResult, save_run, save_search
from tests.loadgen.invoke import document
from tests.loadgen.runs.samples import record, setup

ODD = "_<script>$\\x$[/b]会\x07"  # special to matplotlib, HTML, TeX, rich and XML
LATE = record(first_token_s=9.0, end_s=10.0)


def search(run):
    curve = [LoadPoint(0.1, 0.99, 1.1), LoadPoint(0.2, 0.95, 3), LoadPoint(0.4, 0.5, None, stopped_early=True)]
    contenders = [
        DeploymentResult(policy=ODD, aggregators=1, capacity=0.1, concurrent_sessions=5, score=run.score, curve=curve),
        DeploymentResult(
            policy="hopeless", aggregators=0, capacity=None, concurrent_sessions=None, score=None, curve=[]
        ),
    ]
    return SearchResult(setup=run.setup, load_unit=ODD, contenders=contenders, verdict="Use it. Soon.", config=ODD)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    records = [record(worker=ODD, reason=ODD), record(worker="w", prefill_worker=ODD), record(error=ODD)]
    run = RecordedRun(setup(ODD, trace=ODD, settings={ODD: ODD}, notes=[ODD]), records)
    path = tmp_path_factory.mktemp("page") / "report.html"
    write_page(path, [run, RecordedRun(setup("empty"), [], complete=False)], [search(run)])
    return path


def test_users_text_stays_text(page):
    html = page.read_text()
    assert "<script" not in html
    charts = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]+)', html)]
    assert len(charts) == 4
    assert all(ODD[:-1] in "".join(chart.itertext()) for chart in charts)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_shows_the_verdict_first_and_every_chart_with_nothing_fetched(page, tmp_path):
    (tmp_path / "probe.html").write_text(f"""
        <iframe src="{page.as_uri()}" width="400" onload="
          const page = this.contentDocument;
          document.body.textContent = JSON.stringify({{
            first: page.querySelector('h1, h2, table, img').textContent.trim(),
            drawn: [...page.images].map(image => image.naturalWidth > 0),
            outside: page.querySelectorAll('script, link, [src]:not([src^=data])').length,
            overflows: page.documentElement.scrollWidth > 400,
          }})"></iframe>""")
    quiet = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags = ["--headless", "--disable-gpu", "--allow-file-access-from-files", *quiet.split()]
    flags.append(f"--user-data-dir={tmp_path / 'profile'}")
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    shown = subprocess.check_output(["chromium", *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()], text=True)
    found = json.loads(re.search(r"<body>(.*)</body>", shown)[1])
    assert found == {"first": "Use it.", "drawn": [True] * 4, "outside": 0, "overflows": False}


def test_the_headline_ends_with_the_verdicts_first_paragraph(tmp_path):
    result = search(RecordedRun(setup("run"), [record()]))
    result.verdict = "About 9 agents can work.\nHost memory adds 5%. It is slow."
    write_page(tmp_path / "report.html", [], [result])
    html = (tmp_path / "report.html").read_text()
    assert "<h1>About 9 agents can work.</h1><p>Host memory adds 5%. It is slow.</p>" in html


def test_the_page_stays_small_for_a_long_run(tmp_path):
    records = []
    for number in range(30_000):
        due_s = number / 50
        end_s = due_s + 2 + number % 7
        records.append(record(due_s=due_s, sent_s=due_s, first_token_s=due_s + 1, end_s=end_s, worker=f"w{number % 8}"))
    write_page(tmp_path / "report.html", [RecordedRun(setup(), records)], [])
    assert (tmp_path / "report.html").stat().st_size < 500_000


def test_the_command_numbers_runs_of_the_same_name_and_warns_of_different_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = save_run(tmp_path / "old", setup(settings={"load": "1"}), [LATE])
    save_run(tmp_path / "new", setup(settings={"load": "2"}), [record()])
    save_search(tmp_path / "old", search(run))
    found = document("report", "old", "new", "--out", "both")
    assert [run["setup"]["name"] for run in found["runs"]] == ["run #1", "run #2"]
    assert "not like for like" in found["warnings"][0]
    assert found["searches"][0]["contenders"][0]["capacity"] == 0.1
    assert (tmp_path / "both/report.html").exists()
