"""A survey of this machine, as one block of Markdown to paste into an issue."""

import textwrap
from collections.abc import Iterator

from qdiff.engine.survey import DIGEST, PASSES, Survey, Trial
from qdiff.wording import one_line


def as_block(survey: Survey) -> str:
    lines = [f"{name} {version}" for name, version in survey.versions.items()]
    lines.append(f"digest by the definition: {_digest(survey.definition)}")
    for trial in survey.trials:
        lines += ["", *_lines(trial)]
    return "\n".join(["```text", *lines, "```"])


def _lines(trial: Trial) -> Iterator[str]:
    device = trial.device
    details = device.name or "none", device.isa, device.driver, "software" * device.software
    yield one_line(f"{device.device}: {', '.join(filter(None, details))}")
    outcomes: dict[str, list[str]] = {}
    for name, outcome in trial.probe:
        outcomes.setdefault(outcome, []).append(name)
    facts = [f"driver: {trial.driver_version}"] if trial.driver_version else []
    for outcome, names in outcomes.items():
        listed = ", ".join(names)
        facts.append(f"passes: {listed}" if outcome == PASSES else f"FAILS: {listed}: {outcome}")
    if trial.digest:
        facts.append(f"digest: {_digest(trial.digest)}")
    for fact in facts or [device.problem or "not probed, since the first device is the one used"]:
        yield textwrap.fill(one_line(fact), 100, initial_indent="  ", subsequent_indent="    ")


def _digest(digest: str) -> str:
    return f"{digest} ({'right' if digest == DIGEST else f'WRONG, should be {DIGEST}'})"
