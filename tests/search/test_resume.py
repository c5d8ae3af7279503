import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_jsonable_python

from kernelloop import UserError
from kernelloop.core.resume import guard
from kernelloop.pipeline import load_recipe

RECIPE = load_recipe("smoke", ["curate.imports=[a, b]", "curate.teacher.model=m", "sft.lora.rank=4"])


def leaves(model, path=()):
    """Each setting's path, and whether it has its default."""
    for name, value in model:
        sections = dict(enumerate(value)) if name == "imports" else {}
        for index, section in sections.items():
            yield from leaves(section, (*path, name, index))
        if hasattr(value, "model_dump"):
            yield from leaves(value, (*path, name))
        elif not sections:
            field = type(model).model_fields.get(name)
            default = field and not field.is_required() and field.get_default(call_default_factory=True) == value
            yield (*path, name), bool(default)


def section_of(saved, path):
    return saved if len(path) == 1 else section_of(saved[path[0]], path[1:])


LEAVES = dict(leaves(RECIPE))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sets(st.sampled_from([path for path, default in LEAVES.items() if default])))
def test_a_run_from_before_any_keys_existed_continues(paths):
    saved = to_jsonable_python(RECIPE)
    for path in paths:
        del section_of(saved, path)[path[-1]]
    assert guard(saved, RECIPE, str) is None


def test_every_change_is_refused_by_its_key_unless_it_may_change():
    for path, default in LEAVES.items():
        saved = to_jsonable_python(RECIPE)
        section_of(saved, path)[path[-1]] = "other"
        key = re.escape(".".join(map(str, path)))
        with pytest.raises(UserError, match=f'^{key} was "other" and is now '):
            guard(saved, RECIPE, str)
        guard(saved, RECIPE, str, {path[0]: {path[1]: True} if path[1:] else True})
        if not default:
            del section_of(saved, path)[path[-1]]
            with pytest.raises(UserError, match=f"^{key} was "):
                guard(saved, RECIPE, str)
