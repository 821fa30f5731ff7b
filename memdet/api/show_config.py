"""`memdet train --print-config`: the config that a run would start with, and the reason for each derived value."""

import math
from collections.abc import Iterator, Mapping

import yaml

from memdet.config.lazy import to_plain
from memdet.config.selection import Selection
from memdet.jobs.resolve import resolve
from memdet.runs.description import recorded_sections


def config_as_yaml(selection: Selection, resume: bool) -> str:
    resolved = resolve(selection, "inspect", resume=resume)
    sections = recorded_sections(to_plain(resolved.config))
    text = yaml.safe_dump(sections, sort_keys=False, allow_unicode=True, width=math.inf)
    return _with_comments(text, resolved.reasons)


def _with_comments(text: str, reasons: Mapping[str, str]) -> str:
    """Put each reason at the end of its key's line. That of a key which was taken out goes below the config."""
    lines = text.splitlines()
    line_numbers = dict(_line_numbers(yaml.compose(text, yaml.SafeLoader), ""))
    for key, reason in reasons.items():
        one_line = " ".join(reason.split())
        if key in line_numbers:
            lines[line_numbers[key]] += f"  # {one_line}"
        else:
            lines.append(f"# {key}: {one_line}")
    return "\n".join(lines) + "\n"


def _line_numbers(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int]]:
    """Yield each dotted key with the line on which a comment on it can stand."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _line_numbers(item, f"{prefix}{index}.")
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            is_scalar = isinstance(value, yaml.ScalarNode)  # a text may run over several lines
            yield prefix + name.value, value.end_mark.line if is_scalar else name.start_mark.line
            yield from _line_numbers(value, f"{prefix}{name.value}.")
