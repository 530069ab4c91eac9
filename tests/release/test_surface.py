"""What release 6eafcb2 offered is still offered. Additions pass. Never edit `surface.json`."""

import json
import pkgutil
from pathlib import Path

import pytest
from release import surface

PINNED = json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.fixture(scope="module")
def results(seeded):
    return surface.results(seeded())


def test_every_name_is_still_there():
    for name in PINNED["names"]:
        pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", PINNED["calls"])
def test_a_call_takes_the_same_arguments(name):
    today = surface.parameters(pkgutil.resolve_name(name))
    assert not list(surface.broken_calls(PINNED["calls"][name], today))


@pytest.mark.parametrize("kind", PINNED["attributes"])
def test_a_result_has_the_same_attributes_and_methods(results, kind):
    assert not [name for name in PINNED["attributes"][kind] if not hasattr(results[kind], name)]
    for name, old in PINNED["methods"].get(kind, {}).items():
        today = surface.parameters(getattr(results[kind], name))
        assert not list(surface.broken_calls(old, today)), name


@pytest.mark.parametrize("command", PINNED["flags"])
def test_a_command_takes_the_same_flags(command):
    assert not list(surface.broken_flags(PINNED["flags"][command], surface.flags(command)))


@pytest.mark.parametrize("case", PINNED["json"])
def test_a_command_prints_the_same_fields(case, seeded, tmp_path):
    printed = surface.printed(case, seeded(), tmp_path)
    assert printed["version"] == 1
    assert not list(surface.broken_fields(PINNED["json"][case], surface.fields(printed)))


@pytest.mark.parametrize(
    ("today", "breaks"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda z, b=1, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=3, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_only_additions_to_a_call_pass(today, breaks):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert any(surface.broken_calls(old, surface.parameters(today))) == breaks


def test_only_additions_to_flags_and_fields_pass():
    flag = PINNED["flags"]["qdiff verify"]["--device"]
    old = {"-a": flag}
    assert not any(surface.broken_flags(old, {"-a": flag | {"choices": None}, "-b": flag}))
    for change in {"default": 0}, {"choices": ["cpu"]}, {"required": True}, {"values": 0}:
        assert any(surface.broken_flags(old, {"-a": flag | change}))
    assert any(surface.broken_flags(old, {"-b": flag}))

    old = surface.fields({"a": [{"b": 1}]})
    assert not any(surface.broken_fields(old, surface.fields({"a": [{"b": 2.5, "c": 0}]})))
    for today in {"a": [{"c": 1}]}, {"a": [{"b": "1"}]}:
        assert any(surface.broken_fields(old, surface.fields(today)))
