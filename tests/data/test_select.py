import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernelloop import UserError
from kernelloop.data.select import select_file
from kernelloop.data.tables import Rejects


def samples(outcomes, **shared):
    """`outcomes` are (characters of reasoning, a speedup or a status), and perhaps further columns."""
    return [
        {
            "task_id": "t",
            "reasoning": "é" * length,
            "answer": f"answer {number}",
            "status": outcome if isinstance(outcome, str) else "correct",
            "speedup": None if isinstance(outcome, str) else outcome,
            **shared,
            **dict(*more),
        }
        for number, (length, outcome, *more) in enumerate(outcomes)
    ]


def lines(table):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table)


CLEAN = samples([(20, 1.0), (10, 2.5), (30, "wrong")]) + samples([(10, 1.0), (20, 6.5)], task_id=7)


@pytest.fixture
def run(tmp_path, rows):
    def selected(data, rule="concur", **options):
        (tmp_path / "in").write_bytes(data if isinstance(data, bytes) else lines(data).encode())
        rejects = Rejects(tmp_path / "rejected.jsonl")
        select_file(tmp_path / "in", tmp_path / "out.jsonl", rule, rejects, **options)
        rejects.save(append=False)
        return rows(tmp_path / "out.jsonl")

    return selected


@pytest.fixture
def kept(run):
    return lambda rule, table, **options: [int(row["answer"].split()[1]) for row in run(table, rule, **options)]


@pytest.mark.parametrize(
    ("rule", "outcomes", "expected"),
    [
        ("concur", [(20, 1.0), (10, 2.0)], [1]),
        ("concur", [(10, 1.0), (20, 2.0)], []),
        ("concur", [(10, 1.0), (10, 2.0)], [1]),
        ("concur", [(10, 1.98), (20, 2.0)], [0]),
        ("concur", [(10, 1.0), (20, 6.0), (30, 7.0), (40, 5.0)], [1, 2]),
        ("concur", [(10, 7.0), (20, 6.0)], [0, 1]),
        ("concur", [(10, 1.0, {"operators": 1}), (20, 2.0)], [1]),
        ("concur", [(5, "wrong"), (10, 2.0)], []),
        ("concur", [(5, "judge_error"), (10, 2.0)], [1]),
        ("concur", [(5, "wrong"), (20, "correct"), (10, "correct")], [2]),
        ("concur", [(20, -1.0), (10, -1.0)], [1]),
        ("concur", [(20, 9.0, {"status": "wrong"}), (10, 1.0)], [1]),
        ("concur", [(5, "wrong"), (10, 2.0, {"turn": 1})], [1]),
        ("concur", [(50, 2.0), (10, 2.0, {"turn": 1})], [0]),
        ("fastest", [(10, 1.0), (20, 2.0), (30, 2.01)], [1]),
        ("fastest", [(10, 1.9), (20, 2.0)], [1]),
        ("fastest", [(10, 1.9), (20, 2.0, {"spread": 0.1})], [0]),
        ("fastest", [(20, "correct"), (10, "correct")], [1]),
        ("shortest", [(5, "wrong"), (10, 1.0), (20, 2.0)], [1]),
        ("all", [(5, "wrong"), (10, 1.0), (20, 2.0), (1, "unchecked")], [1, 2]),
    ],
)
def test_rules(kept, rule, outcomes, expected):
    assert kept(rule, samples(outcomes)) == expected


def test_random_follows_the_seed(kept):
    table = samples([(10, 1.0), (20, 2.0), (5, "wrong")])
    draws = [kept("random", table, seed=seed) for seed in range(12)]
    assert draws == [kept("random", table, seed=seed) for seed in range(12)]
    assert {number for (number,) in draws} == {0, 1}


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rule=st.sampled_from(["concur", "shortest", "fastest", "random", "all"]),
    outcomes=st.lists(
        st.tuples(st.integers(0, 9), st.floats(0.1, 9) | st.sampled_from(["wrong", "correct"])), min_size=1, max_size=6
    ),
)
def test_only_correct_samples_are_kept_whatever_their_order(kept, rule, outcomes):
    table = [row | {"sample": number} for number, row in enumerate(samples(outcomes))]
    numbers = kept(rule, table)
    assert numbers == kept(rule, table[::-1])[::-1]
    assert all(outcomes[number][1] != "wrong" for number in numbers)
    if rule != "concur":
        assert bool(numbers) == any(outcome != "wrong" for _, outcome in outcomes)


@pytest.mark.parametrize(
    "data",
    [
        lines(CLEAN).encode("utf-8-sig"),
        lines(CLEAN).replace("\n", "\r\n \r\n").encode("utf-16"),
        lines(CLEAN).replace("\n", "\r\n").encode("cp1252"),
        lines(CLEAN).rstrip().encode(),
        lines(row | {"speedup": f" {row['speedup']}", "status": row["status"].title()} for row in CLEAN).encode(),
        lines(CLEAN).replace("null", "NaN").encode(),
        lines(CLEAN).encode() + '{"task_id": "t", "reasoning": "é'.encode()[:-1],
    ],
    ids=["mark", "utf-16", "windows", "no last newline", "numbers as text", "nan", "torn"],
)
def test_how_a_file_was_saved_changes_nothing(run, data):
    assert run(data) == [CLEAN[1], CLEAN[4]]


@pytest.mark.parametrize(
    "bad",
    [
        "{oops",
        "[1]",
        *(json.dumps(CLEAN[0] | change) for change in ({"speedup": "fast"}, {"speedup": True}, {"speedup": 1e999})),
        *(json.dumps(CLEAN[0] | change) for change in ({"status": "fine"}, {"reasoning": None}, {"task_id": []})),
        json.dumps({"task_id": "t"}),
    ],
)
def test_a_malformed_row_is_reported_and_set_aside(run, bad, tmp_path, rows, capsys):
    assert run(f"\n{bad}\n{lines(CLEAN)}".encode()) == [CLEAN[1], CLEAN[4]]
    assert "in, line 2: " in capsys.readouterr().err
    assert [(row["line"], row["text"]) for row in rows(tmp_path / "rejected.jsonl")] == [(2, bad)]


def test_a_missing_column_names_those_found(run):
    with pytest.raises(UserError, match=r"no column speedup; the columns found are task_id, .*status, Speed$"):
        run(lines(CLEAN).replace("speedup", "Speed").encode())
    with pytest.raises(UserError, match=r"holds no samples .*line 1: not JSON"):
        run(b"task_id,reasoning\n")


def test_parquet_in_and_out(run, tmp_path):
    table = [row | {"task_id": str(row["task_id"]), "tags": ["a"]} for row in CLEAN]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "in.parquet")
    assert run((tmp_path / "in.parquet").read_bytes()) == [table[1], table[4]]
    select_file(tmp_path / "in.parquet", tmp_path / "out.parquet", "concur", Rejects(tmp_path / "none"))
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == [table[1], table[4]]
    with pytest.raises(UserError, match="cannot read"):
        run((tmp_path / "in.parquet").read_bytes()[:-9])


def test_texts_are_not_held_in_memory(tmp_path):
    (tmp_path / "in").write_text(lines(samples([(10_000, 6.0)] * 1000)))
    tracemalloc.start()
    counts = select_file(tmp_path / "in", tmp_path / "out", "concur", Rejects(tmp_path / "none"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts["kept"] == 1000
    assert peak < 2_000_000


def test_the_command(command, tmp_path, rows):
    source = tmp_path / "samples.jsonl"
    source.write_text(text := lines(samples([(20, "correct"), (10, "correct")])) + "oops\n")
    result = command("select", source, "--output", tmp_path / "kept.jsonl", "--json")
    assert (result.returncode, json.loads(result.stdout)["set_aside"]) == (0, 1)
    assert "No GPU times" in result.stderr
    assert [row["answer"] for row in rows(tmp_path / "kept.jsonl")] == ["answer 1"]
    assert rows(tmp_path / "kept.rejected.jsonl")[0]["line"] == 3
    assert (command("select", source, "--output", source).returncode, source.read_text()) == (2, text)
