"""The journal, the progress lines and YAML configuration, which all stages use."""

import fcntl
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from kernelloop.core import progress
from kernelloop.core.config import load_config, override
from kernelloop.core.errors import UserError
from kernelloop.core.journal import Journal, in_use, read_journal


def test_a_journal_cut_at_any_byte_keeps_its_whole_rows(tmp_path):
    path, rows = tmp_path / "log.jsonl", [{"a": "é\n\u2028\ud800"}, {"b": {"c": [1]}}, {}]
    with Journal(path) as journal:
        journal.append(*rows)
    data = path.read_bytes()
    for end in range(len(data) + 1):
        path.write_bytes(data[:end])
        whole = rows[: data[: end + 1].count(b"\n")]
        assert list(read_journal(path)) == whole
        with Journal(path) as journal:
            journal.append({"next": 1})
            assert list(journal) == [*whole, {"next": 1}]


def test_a_long_torn_line_is_cut(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"a": 1}\n{"b": "' + "x" * 300_000)
    Journal(path).close()
    assert path.read_text() == '{"a": 1}\n'


def test_damage_within_a_journal_is_named_and_left_alone(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(text := '{"a": 1}\noops\n{"a": 2}\n')
    with Journal(path) as journal, pytest.raises(UserError, match="line 2"):
        list(journal)
    assert path.read_text() == text


def test_a_journal_has_one_writer_with_any_number_of_threads(tmp_path):
    with Journal(tmp_path / "log.jsonl") as journal, ThreadPoolExecutor(4) as pool:
        list(pool.map(journal.append, [{"n": n, "text": "x" * 10_000} for n in range(100)]))
        with pytest.raises(UserError, match="another run"):
            Journal(journal.path)
    with Journal(journal.path) as again:
        assert sorted(row["n"] for row in again) == list(range(100))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_its_runs_lock(tmp_path):
    forking = multiprocessing.get_context("fork")
    meeting = forking.Barrier(2, timeout=60)
    with Journal(path := tmp_path / "log.jsonl"):
        (worker := forking.Process(target=lambda: (meeting.wait(), meeting.wait()))).start()
        meeting.wait()
        held = [in_use(path)]
    held.append(in_use(path))
    meeting.wait()
    worker.join()
    assert held == [True, False]


def test_a_look_at_the_lock_does_not_turn_a_run_away(tmp_path, monkeypatch):
    with (path := tmp_path / "log.jsonl").open("w") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        monkeypatch.setattr("time.sleep", lambda _: looking.close())
        with Journal(path):
            assert in_use(path)


def test_progress_in_a_log_is_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", float("inf"))
    assert list(progress.track("abc", "[red]\x1b[2Jwork", total=5, done=2)) == ["a", "b", "c"]
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("[red] [2Jwork: 5/5 in ") and err.count("\n") == 1
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    list(progress.track("ab", "work", total=2))
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["1/2", "2/2"]


def test_progress_in_a_terminal_shows_markup_as_text(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress.Progress("[/oops]", 2) as bar:
        bar.advance(2, note="[bold]")
    err = capsys.readouterr().err
    assert "[/oops]" in err and "[bold]" in err and "2/2" in err


class Inner(BaseModel, extra="forbid"):
    rate: float = 0.0
    save: str = "steps"


class Outer(BaseModel, extra="forbid"):
    name: str = ""
    inner: Inner = Inner()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_config_saved_anywhere(tmp_path, encoding):
    path = tmp_path / "c.yaml"
    path.write_bytes("name: café\r\ninner:\r\n  save:\xa0no\r\n".encode(encoding))
    assert load_config(Outer, path, ["inner.rate=1e-4"]) == Outer(name="café", inner=Inner(rate=1e-4, save="no"))


def test_overrides_are_typed_and_leave_the_original_alone():
    values = {"a": {"b": 1}}
    result = override(values, ["a.c=2e3", "d.e=[1, x]", "f=True", "g=a=b", "h=1_000", "i=12:30", "j="])
    assert result == {
        "a": {"b": 1, "c": 2000.0},
        "d": {"e": [1, "x"]},
        "f": True,
        "g": "a=b",
        "h": 1000,
        "i": "12:30",
        "j": None,
    }
    assert values == {"a": {"b": 1}}


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("inner:\n  rat: 1\n", [], "unknown key 'inner.rat'"),
        ("", ["nam=x"], "unknown key 'nam'"),
        ("inner:\n  rate: 1\n  rate: 2\n", [], "line 3: 'rate' is given twice"),
        ("inner:\n\trate: 1\n", [], "line 2: use spaces"),
        ("inner:\n  rate: fast\n", [], "inner.rate: Input should be a valid number"),
        ("- a\n", [], "key: value"),
        ("name: !!python/name:os.getcwd\n", [], "could not determine a constructor"),
        ("name: &a [*a]\n", [], "limit"),
        ("name: \x00\n", [], "not YAML"),
        ("name: x\n", ["name.first=y"], "has no keys"),
        ("", ["name"], "key=value"),
    ],
)
def test_bad_config_gets_one_line(tmp_path, text, overrides, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        load_config(Outer, tmp_path / "c.yaml", overrides)
    assert "\n" not in str(caught.value)
