"""Metrics and reports, from verdicts written out here: a CPU gives no times."""

import itertools
import json
from html.parser import HTMLParser

import pytest

from kernelloop.eval import Evaluation, Sample, Sampling, pass_at_k, score, summary_lines, write_report
from kernelloop.eval.gains import gain
from kernelloop.eval.metrics import wilson
from kernelloop.sandbox import Settings, Verdict
from kernelloop.tasks import Task


def samples(**results):
    """For each task, a list of speedups (correct answers) and statuses. None stands for a missing answer."""
    return [
        Sample(
            model="m",
            task=task,
            group=task[0],
            sample=index,
            answer=None if result is None else f"# answer {task} {index}",
            verdict=Verdict(status="correct", engine="replay", speedup=result)
            if isinstance(result, float)
            else Verdict(status=result or "no_code", engine="replay"),
        )
        for task, row in results.items()
        for index, result in enumerate(row)
    ]


def evaluation(rows, gpu=None, suite="suite"):
    tasks = list({row.task: Task(row.task, f"# task {row.task}", row.group) for row in rows}.values())
    settings = Settings(device="cuda" if gpu else "cpu", engine="replay", policy="library")
    return Evaluation(suite, tasks, {rows[0].model: rows}, settings, gpu, Sampling())


def test_pass_at_k_equals_counting_every_draw():
    for n in range(1, 9):
        for c, k in itertools.product(range(n + 1), range(1, n + 1)):
            draws = list(itertools.combinations(range(n), k))
            assert pass_at_k(n, c, k) == pytest.approx(sum(min(draw) < c for draw in draws) / len(draws))
    assert pass_at_k(2000, 1, 1000) == 0.5
    with pytest.raises(ValueError, match="not defined"):
        pass_at_k(2, 1, 3)


def test_scores_worked_out_on_paper():
    rows = samples(a=[4.0, 1.0, "wrong", "wrong"], b=[2.0, "timeout"], c=[None], d=["bad_task", "bad_task"])
    result = score(rows, timed=True)
    assert (result.tasks, result.samples, result.correct) == (4, 9, 0.25)
    assert result.pass_at == pytest.approx({"1": 0.25, "2": (5 / 6 + 1) / 4})
    assert [result.fast[p] for p in ("0", "1", "2")] == [0.25, (1 / 4 + 1 / 2) / 4, 1 / 16]
    assert result.speedup == pytest.approx(2.0)
    assert result.statuses == {"correct": 3, "wrong": 2, "timeout": 1, "no_code": 1, "bad_task": 2}
    assert result.gaps == {"missing": ["c"], "bad_task": ["d"]}


def test_wilson_intervals():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


def test_the_report_keeps_the_contract(tmp_path):
    main = evaluation(samples(a1=["correct"], a2=["wrong"], b1=["unchecked"]))
    further = evaluation(samples(c=[0.5, 3.0, "wrong"]), "H100", "further")
    returned = write_report(tmp_path, main, further, training={"sft": {"loss": [2.0, float("nan"), 1.0], "steps": 3}})
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert report == returned
    assert [report[key] for key in ("version", "protocol", "policy", "gpu")] == [1, "kernelloop", "library", None]
    model = report["models"]["m"]
    assert [model[key] for key in ("tasks", "samples", "correct", "pass_at", "fast")] == [
        3,
        3,
        1 / 3,
        {"1": 1 / 3},
        None,
    ]
    assert {group: part["correct"] for group, part in model["groups"].items()} == {"a": 0.5, "b": 0}
    assert report["further"][0]["models"]["m"]["fast"]["1"] == 1 / 3

    page = (tmp_path / "report.html").read_text()
    assert "# answer c 1" in page and "# answer c 0" not in page and "# task c" in page
    assert page.count("<polyline") == 2
    for text in (page, "\n".join(summary_lines(report))):
        assert "1 of 3 tasks had answers that this machine cannot run" in text


def test_text_stays_text_and_the_page_stands_alone(tmp_path):
    text = "</pre></title>\"'><script src=x></script><img onerror=x>{{ 6 * 7 }}\ud800\x1b[2J"
    verdict = Verdict(status="wrong", engine="replay", message=text.replace("\ud800", ""))
    row = Sample(model=text, task=Task(text, "").name, group=text, sample=0, file=text, answer=text, verdict=verdict)
    rows = [row, row.model_copy(update={"task": "other", "group": "other"})]
    report = write_report(tmp_path, evaluation(rows, text, text), training={text: {text: text, "k" + text: [1, 2]}})

    tags, attributes, shown = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(name for name, _ in attrs)

        handle_data = shown.append

    Reader().feed((tmp_path / "report.html").read_text())
    assert not tags & {"script", "img", "link"} and not attributes & {"src", "href", "onerror"}
    assert text.replace("\ud800", "?") in shown
    assert all(line.isprintable() for line in summary_lines(report))


def test_a_gain_is_paired_by_task():
    # Tasks differ a thousandfold, and each gains just 10%. One is won and one is lost.
    old = samples(**{f"t{n}": [2.0**n] for n in range(11)}, won=["wrong"], lost=[9.0])
    new = samples(**{f"t{n}": [1.1 * 2.0**n] for n in range(11)}, won=[9.0], lost=["wrong"])
    found = gain(old, new)
    assert (found["correct"], found["timed_tasks"]) == (0, 11)
    assert found["correct_interval"][0] < 0 < found["correct_interval"][1]
    assert [found["speedup"], *found["speedup_interval"]] == pytest.approx([1.1] * 3)
    assert gain(old[:3], new[:3])["speedup_interval"] is None
