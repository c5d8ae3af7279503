import json

import pyarrow
import pyarrow.parquet
import pytest

from kernelloop import UserError
from kernelloop.core.config import load_config
from kernelloop.core.errors import JudgeOutage
from kernelloop.data import CurateConfig, curate, read_tasks
from kernelloop.data.config import Import
from kernelloop.data.importers import read_import
from kernelloop.data.tables import Rejects
from kernelloop.policy import extract, format_reply
from kernelloop.sandbox import Admission

# Model-written, in the style of Inductor's output in KernelBook.
INDUCTOR = """import torch
from torch._inductor.select_algorithm import extern_kernels
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import grid
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
from torch._inductor.runtime import triton_helpers
from torch import nn
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda
reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor


@triton.jit
def triton_poi_fused_relu_0(in_out_ptr0, in_ptr0, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    xmask = xindex < xnumel
    tmp2 = tl.load(in_out_ptr0 + xindex, xmask) + tl.load(in_ptr0 + xindex % 5, xmask)
    tl.store(in_out_ptr0 + xindex, triton_helpers.maximum(tl.full([1], 0, tl.int32), tmp2), xmask)


def call(args):
    primals_1, primals_2, primals_3 = args
    args.clear()
    assert_size_stride(primals_3, (8, 24), (24, 1))
    with torch.cuda._DeviceGuard(0):
        torch.cuda.set_device(0)
        buf0 = empty_strided_cuda((8, 5), (5, 1), torch.float32)
        extern_kernels.mm(primals_3, reinterpret_tensor(primals_1, (24, 5), (1, 24), 0), out=buf0)
        get_raw_stream(0)
        triton_poi_fused_relu_0[grid(40)](buf0, primals_2, 40, XBLOCK=32, num_warps=1, num_stages=1)
    return buf0, primals_3


class LinearNew(nn.Module):
    def __init__(self, inner, bias=True, outer=3):
        super(LinearNew, self).__init__()
        self.fc = nn.Linear(inner, outer, bias)

    def forward(self, input_0):
        return call([self.fc.weight, self.fc.bias, input_0])[0]
"""


def parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)


def read(path, **options):
    return list(read_import(Import(path=str(path), **options), Rejects(path.parent / "rejected.jsonl")))


@pytest.fixture(scope="module")
def folder(judge, module, kernel, tmp_path_factory):
    root = tmp_path_factory.mktemp("imports")
    files = {
        "suite/level2/1_Fused.py": module("return torch.tanh(self.fc(x)) * 2", "self.fc = nn.Linear(24, 4)"),
        "suite/level1/2_Sigmoid.py": module("return torch.sigmoid(x)"),
        "mine/a_flat.py": module("return (x * 0).exp()"),
        "mine/b_sound.py": "# SPDX-License-Identifier: BSD-3-Clause\n# café\n" + module("return (x * 2).exp()"),
        "mine/c_twin.py": module("return torch.exp(0.5 * x)", shapes=((3, 5, 7),), name="Twin"),
        "mine/copied.py": module("return 3 * self.a(x).tanh()", "self.a = nn.Linear(9, 9)", ((2, 9),)),
        "mine/helper.py": "def helper(): ...",
        "mine/single.py": module("return x.sigmoid()", name="Gate").partition("def get_init_inputs")[0],
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig" if "single" in name else "cp1252"))

    layer = module(
        "return F.relu(self.fc(x))",
        "self.fc = nn.Linear(inner, outer, bias)",
        name="Linear",
        arguments=", inner, bias=True, outer=3",
        given="[[], {'inner': 24,\n        'outer': 5}]",
    )
    book = {"python_code": layer, "triton_code": INDUCTOR, "entry_point": "Linear", "repo_name": "a/b"}
    parquet(root / "book/data.parquet", [book | {"licenses": ["MIT"]}])
    (root / "book/README.md").write_text("---\nlicense: other\n---\n")

    claims = [("x * x + 1", 1.1), ("x * x", 99.0)]
    concur = pyarrow.Table.from_pylist(
        [
            {
                "pytorch_code": module("return x * x + 1"),
                "generated_think": "Fuse.",
                "generated_code": f"```python\n{kernel(expression)}```",
                "speedup_over_eager": speedup,
            }
            for expression, speedup in claims
        ]
    )
    with pyarrow.ipc.new_stream(root / "concur.arrow", concur.schema) as stream:
        stream.write_table(concur)

    texts = ["Do it.", format_reply("Hm.", kernel("x")), "Wrong.", f"The sign.\n```python\n{kernel('-tl.abs(x)')}```"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    talk = {"messages": messages, "original_python_code": module("return -x.abs()"), "entry_point": "Model"}
    parquet(root / "talks.parquet", [talk | {"final_speedup": 2.0}])
    truth = {"ground_truth": module("return x.cumsum(1)", name="Scan")}
    parquet(root / "rl.parquet", [{"prompt": [], "reward_model": truth, "extra_info": {"entry_point": "Scan"}}])
    agent = {"code": module("return x.sin().cos()"), "ops": '["sin", "cos"]', "data_source": "torch#2"}
    (root / "agent.jsonl").write_text(f'{{"code": 5}}\n{json.dumps(agent)}\n{{"code": "imp')

    imports = [str(root / name) for name in ("mine", "book", "concur.arrow", "talks.parquet", "rl.parquet")]
    imports.append({"path": str(root / "agent.jsonl"), "licence": "<b>CC|BY</b>"})
    config = CurateConfig(imports=imports, exclude=[str(root / "suite")], test_share=0.15, select="all")
    curate(config, judge, root / "out")
    return root / "out"


def short(name):
    return name.rpartition("-")[0]


def test_what_was_dropped_and_why(folder, rows):
    dropped = {short(row["name"]): (row["why"], row["detail"]) for row in rows(folder / "dropped.jsonl")}
    assert {name: why for name, (why, _) in dropped.items()} == {
        "mine/a_flat": "refused",
        "mine/c_twin": "duplicate",
        "mine/copied": "matches evaluation",
        "mine/helper": "not a task",
    }
    assert short(dropped["mine/c_twin"][1]) == "mine/b_sound"
    assert dropped["mine/copied"][1].endswith("level2/1_Fused")
    (single,) = rows(folder / "single_operators.jsonl")
    assert (short(single["name"]), single["matches"].rpartition(" ")[2]) == ("mine/single", "level1/2_Sigmoid")
    assert [(row["file"], row["line"]) for row in rows(folder / "rejected.jsonl")] == [
        ("agent.jsonl", 1),
        ("agent.jsonl", 3),
    ]


def test_every_row_has_its_source_and_licence(folder, rows):
    tasks = rows(folder / "rl_tasks.jsonl") + rows(folder / "test_tasks.jsonl")
    assert {short(row["name"]): (row["provenance"], row["licence"]) for row in tasks} == {
        "mine/b_sound": ("mine (b_sound.py)", "BSD-3-Clause"),
        "mine/single": ("mine (single.py)", "unknown"),
        "book/Linear": ("book (a/b)", "MIT; data set: other"),
        "concur/task": ("concur.arrow", "unknown"),
        "talks/task": ("talks.parquet", "unknown"),
        "rl/Scan": ("rl.parquet", "unknown"),
        "agent/task": ("agent.jsonl", "<b>CC|BY</b>"),
    }
    assert [short(task.name) for task in read_tasks(folder / "test_tasks.jsonl")] == ["agent/task"]
    credit = {row["name"]: (row["provenance"], row["licence"]) for row in tasks}
    for name in ("samples.jsonl", "judged.jsonl", "selected.jsonl", "sft.jsonl"):
        assert all((row["provenance"], row["licence"]) == credit[row["task_id"]] for row in rows(folder / name))
    assert r"| agent.jsonl | \<b\>CC\|BY\</b\> | 1 | 0 |" in (folder / "README.md").read_text()


def test_imported_answers_are_judged_again(folder, rows):
    judged = [row for row in rows(folder / "judged.jsonl") if row["origin"] == "imported"]
    assert {(short(row["task_id"]), row["sample"], row["turn"]): row["status"] for row in judged} == {
        ("book/Linear", 0, 0): "correct",
        ("concur/task", 0, 0): "correct",
        ("concur/task", 1, 0): "wrong",
        ("talks/task", 0, 0): "wrong",
        ("talks/task", 0, 1): "correct",
    }
    assert not any(row["speedup"] for row in judged)
    (talk,) = (row for row in rows(folder / "sft.jsonl") if row["turn"])
    assert [message["role"] for message in talk["prompt"]] == ["user", "assistant", "user"]
    assert (talk["prompt"][-1]["content"], extract(talk["completion"]).reasoning) == ("Wrong.", "The sign.")
    assert [row["pass_rate"] for row in rows(folder / "rl_tasks.jsonl") if row["group"] == "concur"] == [0.5]


def test_a_second_run_adds_nothing(folder, judge):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    (folder / "tasks.jsonl").write_bytes(before["tasks.jsonl"][:-9])
    curate(load_config(CurateConfig, folder / "curate.yaml"), judge, folder)
    changed = {path.name for path in folder.iterdir() if path.read_bytes() != before[path.name]}
    assert changed <= {"admissions.jsonl", "rejected.jsonl"}
    assert (folder / "rejected.jsonl").read_bytes().removeprefix(before["rejected.jsonl"]).count(b"\n") == 1


@pytest.mark.parametrize("name", ["Scale", "Model"])
def test_keyword_only_arguments_get_an_adaptor(judge, module, kernel, tmp_path, name):
    task = module("return x * self.k", "self.k = k", name=name, arguments=", *, k", given="[[], {'k': 3}]")
    answer = kernel("x * 3", f"{name}New", ", *, k")
    parquet(tmp_path / "a.parquet", [{"python_code": task, "triton_code": answer, "entry_point": name}])
    (found,) = read(tmp_path / "a.parquet")
    assert judge.judge(found.task.task, found.answers[0].code).correct


def test_from_the_hub(module, tmp_path, monkeypatch):
    """Through the hub's own client, from its cache."""
    repository, commit = tmp_path / "datasets--team--ops", "a1" * 20
    parquet(repository / f"snapshots/{commit}/data/train.parquet", [{"code": module(f"return x + {n}")} for n in "123"])
    (repository / f"snapshots/{commit}/README.md").write_text("---\nlicense: mit\n---\n")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    found = list(read_import(Import(path="team/ops", limit=2), Rejects(tmp_path / "none")))
    assert [(row.task.provenance, row.task.licence) for row in found] == [("team/ops@a1a1a1a1a1a1", "mit")] * 2
    with pytest.raises(UserError, match="cannot be downloaded"):
        list(read_import(Import(path="hf:team/other"), Rejects(tmp_path / "none")))


def test_a_file_without_tasks_names_its_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"torch": "", "id": 1}\n')
    with pytest.raises(UserError, match="the columns found are torch, id"):
        read(tmp_path / "a.jsonl")
    with pytest.raises(UserError, match="no file or folder"):
        read(tmp_path / "b.jsonl")


@pytest.mark.parametrize("stage", ["trace", "admit"])
def test_a_task_that_the_judge_always_fails_on_is_dropped_but_an_outage_drops_nothing(
    judge, module, rows, tmp_path, monkeypatch, stage
):
    def failing(where):
        def ask(task):
            if not where(task):
                return working(task)
            if stage == "trace":
                raise JudgeOutage("no space left")
            return Admission(name=task.name, admitted=False, reason="no space left", judge_failed=True)

        return ask

    for name, forward in {"cursed": "return x * 7", "sound": "return x * 2"}.items():
        (tmp_path / f"{name}.py").write_text(module(forward))
    config, working = CurateConfig(imports=str(tmp_path), exclude=[], dedupe="all"), getattr(judge.backend, stage)
    with monkeypatch.context() as patch, pytest.raises(JudgeOutage, match=r"no space left.*run the command again"):
        down = Admission(name="any", admitted=False, reason="no space left", judge_failed=True)
        patch.setattr(judge.backend, "admit", lambda _: down)
        patch.setattr(judge.backend, stage, failing(lambda _: True))
        curate(config, judge, tmp_path / "out", ["tasks"])
    assert rows(tmp_path / "out/dropped.jsonl") == []

    monkeypatch.setattr(judge.backend, stage, failing(lambda task: "cursed" in task.name))
    curate(config, judge, tmp_path / "out", ["tasks"])
    assert [(row["why"], row["detail"]) for row in rows(tmp_path / "out/dropped.jsonl")] == [
        ("judge failed", "no space left")
    ]
    assert ["sound" in row["name"] for row in rows(tmp_path / "out/tasks.jsonl")] == [True]
