"""vLLM needs a GPU, so these check our side of it, against stand-ins that answer as its source does."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from trl.generation import vllm_client

from kernelloop import UserError
from kernelloop.data.config import Teacher
from kernelloop.policy import Sampling, open_model
from kernelloop.rl import GrpoConfig, rollouts, trainer
from kernelloop.rl.callbacks import HealthWarnings
from kernelloop.sandbox.runtime import gpus


@pytest.fixture
def vllm(monkeypatch):
    module = SimpleNamespace(__spec__=ModuleSpec("vllm", None), SamplingParams=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=lambda *fields: fields))
    monkeypatch.setattr(gpus, "find", lambda: ["a GPU"])
    monkeypatch.setattr("os.environ", dict(os.environ))
    return module


def test_vllm_is_refused_where_it_cannot_run(vllm, monkeypatch):
    with pytest.raises(UserError, match="vLLM needs an NVIDIA GPU"):
        GrpoConfig(use_vllm=True).check("cpu")
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(UserError, match=r"pip install 'kernelloop\[vllm\]'"):
        GrpoConfig(use_vllm=True).check(None)


@pytest.mark.parametrize("option", [{"top_p": 0.95}, {"top_k": 20}, {"min_p": 0.1}])
def test_filtered_sampling_is_refused_with_vllm_alone(option):
    GrpoConfig(**option)
    with pytest.raises(ValueError, match="bias the correction"):
        GrpoConfig(use_vllm=True, **option)


def test_the_correction_is_by_token_and_vllms_context_holds_a_whole_reply(tmp_path):
    config = GrpoConfig(use_vllm=True, max_completion_length=1000, vllm_max_model_length=3000)
    args = trainer.arguments(config, tmp_path, "cpu")
    assert (args.vllm_importance_sampling_mode, args.top_p, args.top_k) == ("token_truncate", 1, 0)
    assert trainer.prompt_limit(config, args, context=32_768) == 2000


def test_a_server_with_raw_log_probabilities_is_refused(monkeypatch, tmp_path):
    settings = {"logprobs_mode": "processed_logprobs", "max_model_len": 4096}

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": "m"}], "vllm_config": {"model_config": settings}}).encode())

    monkeypatch.setattr("os.environ", {key: value for key, value in os.environ.items() if key != "VLLM_HOST_IP"})
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda **_: True)
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        args = trainer.arguments(GrpoConfig(use_vllm=True, vllm_server_port=server.server_port), tmp_path, "cpu")
        assert trainer.server_context(args) == 4096
        assert os.environ["VLLM_HOST_IP"] == "127.0.0.1"
        settings["logprobs_mode"] = "raw_logprobs"
        with pytest.raises(UserError, match="--logprobs-mode processed_logprobs"):
            trainer.server_context(args)
        server.shutdown()


def test_a_gap_in_log_probabilities_and_a_barren_run_are_told_once(capsys):
    watch = HealthWarnings()
    for gap in [0.01] * 9 + [0.5] * 9:
        logs = {"sampling/sampling_logp_difference/mean": gap, "judge/equal_groups": 1.0}
        watch.on_log(None, SimpleNamespace(is_world_process_zero=True), None, logs=logs)
    gap, barren = capsys.readouterr().err.splitlines()
    assert "0.50 a token" in gap and "nothing is learned" in barren


def test_later_turns_take_one_reply_a_prompt_and_the_sampled_tokens_log_probabilities():
    def generate(prompts, images, num_generations):
        assert num_generations == 1  # With more, a server would answer only every so many of the prompts.
        return prompts, [(5, 6)], [[[-0.5], [-1.5]]], None, None

    args = SimpleNamespace(use_vllm=True, vllm_mode="colocate")
    stand_in = SimpleNamespace(args=args, vllm_generation=SimpleNamespace(generate=generate))
    assert rollouts.generate(stand_in, [[1]]) == ([[5, 6]], [[-0.5, -1.5]])


def test_no_request_to_a_server_holds_more_prompts_than_it_takes():
    def generate(prompts, images, num_generations):
        assert 4 * len(prompts) <= 1024  # TRL joins the prompts of the four ranks.
        return prompts, prompts, [[[-0.5]]] * len(prompts), None, None

    args, prompts = SimpleNamespace(use_vllm=True, vllm_mode="server", world_size=4), [[n] for n in range(600)]
    stand_in = SimpleNamespace(args=args, vllm_generation=SimpleNamespace(generate=generate))
    assert rollouts.generate(stand_in, prompts) == (prompts, [[-0.5]] * 600)


def test_evaluation_keeps_to_the_context_reads_the_end_and_frees_the_gpu(vllm, undecided):
    tokenizer, seen = AutoTokenizer.from_pretrained(undecided), {}
    reply = tokenizer.encode("<think>x")

    def generate(prompts, settings, **_):
        seen["settings"] = settings
        ends = [([*reply, tokenizer.eos_token_id], "stop"), (reply, "length")]
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, finish_reason=why)]) for ids, why in ends]

    core = SimpleNamespace(engine_core=SimpleNamespace(shutdown=lambda: seen.update(closed=True)))
    vllm.LLM = lambda model, **options: seen.update(options) or SimpleNamespace(generate=generate, llm_engine=core)
    prompts = {key: [{"role": "user", "content": "1" * n}] for key, n in {"a": 1, "b": 499, "long": 600}.items()}

    found = {}
    for batch in open_model(Teacher(model=str(undecided), vllm=True)).generate(
        prompts, Sampling(samples=2, max_new_tokens=50)
    ):
        found |= {key: (completion.text, completion.finish) for key, completion in batch.items()}

    assert found == {"a": ("<think>x", "stop"), "b": ("<think>x", "length"), "long": ("", "prompt_too_long")}
    first, second = seen["settings"]
    assert (first.max_tokens, second.max_tokens, seen["max_model_len"], seen["closed"]) == (50, 10, 512, True)
    assert first.seed != second.seed and first.temperature == 0.8
    assert (os.environ["VLLM_USE_FLASHINFER_SAMPLER"], os.environ["VLLM_HOST_IP"]) == ("0", "127.0.0.1")
