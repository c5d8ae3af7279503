"""The SDK's own client. The example in the docs takes it through the command, over standard input and output."""

import asyncio

import pytest
from mcp import Client

from kernelloop.integrations.mcp import Tools, server


@pytest.fixture
def call(judge):
    async def ask(name, arguments):
        async with Client(server(Tools(judge))) as client:
            return await client.call_tool(name, arguments) if name else await client.list_tools()

    return lambda name=None, **arguments: asyncio.run(ask(name, arguments))


def test_each_tool_says_what_it_takes(call):
    tools = call().tools
    both = ["task", "answer"]
    assert {tool.name: tool.input_schema["required"] for tool in tools} == {
        "judge": both,
        "profile": both,
        "trace": ["task"],
        "write": ["task"],
    }
    assert all(tool.description and tool.output_schema for tool in tools)


def test_an_agent_traces_and_judges(call, relu):
    traced = call("trace", task=str(relu.path)).structured_content
    assert traced["ops"][0].startswith("t0 = relu(x0)") and "PyTorch may only" in traced["prompt"]
    wrong = call("judge", task=relu.task.source, answer=relu.wrong)
    assert (wrong.is_error, wrong.structured_content["status"]) == (False, "wrong")
    profiled = call("profile", task=relu.task.source, answer=relu.right).structured_content
    assert (profiled["status"], profiled["time_ms"], profiled["profile"]) == ("correct", None, [])
    assert "nothing was timed" in profiled["summary"]


def test_what_is_written_is_correct(call, judge, relu):
    written = call("write", task=relu.task.source).structured_content
    assert written["verdict"]["status"] == "correct" and judge.judge(relu.task, written["source"]).correct
    assert "Rule-generated" in written["source"]


def test_bad_input_is_a_tool_error_with_its_cause(call, relu, tmp_path):
    for result, message in (
        (call("judge", task=relu.task.source, answer=f"{tmp_path}/nowhere.py"), "cannot read"),
        (call("trace", task=relu.broken.source), "missing"),
        (call("write", task="x = 1"), "does not define"),
    ):
        assert result.is_error and message in result.content[0].text
