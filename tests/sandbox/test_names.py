"""Names come from strangers' files, and stay text in terminals and cards."""

import json

import pytest
from defences import RELU

from kernelloop import Task, UserError
from kernelloop.cli.common import run_main
from kernelloop.core import markdown
from kernelloop.tasks.suite import load_suite

ODD = "a\x1b[2J\x1b]0;title\x07\x9b31m\r\n\u202e\udc9bz"


def test_control_characters_leave_a_name_wherever_it_enters(tmp_path):
    (tmp_path / f"{ODD}.py").write_text(RELU.source)
    name = ODD.replace("\udc9b", "")
    rows = [{"name": name, "group": name, "source": RELU.source}]
    rows.append({"name": name, "code": RELU.source, "level": 1, "problem_id": 1})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = [Task(ODD, "", ODD), *load_suite(tmp_path), *load_suite(tmp_path / "rows.jsonl")]
    assert [(task.name + task.group).isprintable() for task in tasks] == [True] * 4


@pytest.mark.parametrize("name", ["level1/19_ReLU", "noyau é\xa0(2)", "行列\u3000積", "می\u200cشود", r"a\x1b"])
def test_ordinary_names_stay_as_they_are(name):
    task = Task(name, "", name)
    assert (task.name, task.group) == (name, name)


def test_cards_and_errors_print_no_control_character(capsys):
    def fail():
        raise UserError(f"cannot read {ODD}")

    with pytest.raises(SystemExit):
        run_main(fail)
    assert capsys.readouterr().err.removesuffix("\n").isprintable()
    assert all(line.isprintable() for line in markdown.table(["name"], [[ODD]]).split("\n"))
