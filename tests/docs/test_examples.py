"""Runs the Python blocks of every page as printed: in order, in one namespace, in a folder of sample files.

A comment on the line before a block holds it back. `<!-- needs a GPU -->` runs it only where there is one.
`<!-- not run: REASON -->` checks only its syntax and its imports from kernelloop.
"""

import ast
import os
import shutil
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from kernelloop.integrations.http import routes
from kernelloop.sandbox.runtime import gpus
from kernelloop.sandbox.service.server import ServiceOptions, serving

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "sandbox/README.md"]
PAGES += sorted(ROOT.glob("src/**/*.md"))


def blocks(page):
    """Each block, padded to the page's line numbers, and the last line of text before it."""
    lines = page.read_text().splitlines()
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence" and token.info.strip() in ("python", "py"):
            start = token.map[0]
            before = next((line.strip() for line in reversed(lines[:start]) if line.strip()), "")
            yield "\n" * (start + 1) + token.content, before


def run(page):
    names = {"__name__": "__main__"}
    for source, before in blocks(page):
        tree = ast.parse(source, str(page))
        if before.startswith("<!-- not run: ") or (before == "<!-- needs a GPU -->" and not gpus.find()):
            tree.body = [node for node in tree.body if "kernelloop" in ast.unparse(node) and is_import(node)]
        exec(compile(tree, str(page), "exec"), names)
    return names


def is_import(node):
    return isinstance(node, ast.Import | ast.ImportFrom)


@pytest.fixture
def folder(judge, tmp_path, monkeypatch):
    """The files that examples may name, and in JUDGE_URL a service."""
    samples = {"tasks/relu_scale.py": ("task.py", "tasks/task.py"), "honest/plain.py": ("answer.py", "answers/task.py")}
    for sample, copies in samples.items():
        for copy in copies:
            (tmp_path / copy).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / "tests/verdicts" / sample, tmp_path / copy)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("KERNELLOOP_TOKEN", raising=False)
    if not gpus.find():  # Each example's judge forks from the session's, which saves it seconds of imports.

        def variant(settings):
            return judge.backend.variant(judge.backend.fit(settings.model_dump(exclude_unset=True)))

        monkeypatch.setattr("kernelloop.sandbox.judge.Local", variant)
    with serving(judge.backend, ServiceOptions(port=0), routes()) as url:
        monkeypatch.setenv("JUDGE_URL", url)
        yield tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=lambda p: str(p.relative_to(ROOT)))
def test_a_pages_examples_run(page, folder):
    assert set(run(page)) > {"__name__", "__builtins__"}


def test_the_reward_that_the_docs_print_rewards():
    from kernelloop import Verdict
    from kernelloop.rewards import Attempt

    reward = run(ROOT / "docs/rewards.md")["reward"]
    found = [reward(Attempt(Verdict(status=status, engine="replay"), tokens=1000)) for status in ("correct", "wrong")]
    assert found == [{"correct": 1.0, "fusion": 1.0, "length": -0.01}, 0.0]


@pytest.mark.parametrize(
    ("before", "code", "error"),
    [
        ("", "1 / 0", ZeroDivisionError),
        ("<!-- not run: needs a download -->", "1 / 0\nfrom kernelloop import Missing", ImportError),
        ("<!-- needs a GPU -->", "1 /", SyntaxError),
    ],
)
def test_a_broken_example_fails(tmp_path, before, code, error):
    (tmp_path / "page.md").write_text(f"{before}\n```python\n{code}\n```\n")
    with pytest.raises(error):
        run(tmp_path / "page.md")
