"""Comparing run folders, and ending a run at a chosen moment."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

from memdet.config.lazy import to_plain


class Killed(BaseException):
    """Like a kill, it is caught by nothing in memdet."""


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.json").read_text(encoding="utf-8").splitlines()]


def untimed_metrics(folder):
    return [{name: value for name, value in line.items() if "time" not in name} for line in metrics(folder)]


def weights(folder, choice="final"):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, f"model_{choice}.safetensors")).items()}


def assert_identical(folder, expected):
    for choice in ("final", "best"):
        torch.testing.assert_close(weights(folder, choice), weights(expected, choice), rtol=0, atol=0)
    assert untimed_metrics(folder) == untimed_metrics(expected)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@contextmanager
def before_call(owner, name, number, action):
    """Call `action` before the call of `owner.name` that has this number, counted from 1."""
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def watched(*arguments, **keywords):
        if next(calls) == number:
            action()
        return real(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, watched)
        yield


@contextmanager
def killed_at(owner, name, number):
    def kill():
        raise Killed

    with before_call(owner, name, number, kill), pytest.raises(Killed):
        yield


@contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def python(*words, **options):
    """Start Python, and leave it running no longer than the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *map(str, words)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process, status=0, encoding="utf-8"):
    printed = process.communicate(timeout=600)[0].decode(encoding)
    assert process.returncode == status, printed
    return printed


def wait_for(path, process):
    deadline = time.monotonic() + 600
    while not path.exists():
        assert process.poll() is None, process.stdout.read().decode(errors="replace")
        assert time.monotonic() < deadline
        time.sleep(0.01)


def keys_from_weights(resolved):
    """Return the values that a resolved config has for the reason that they match its starting weights."""
    keys = [key for key, reason in resolved.reasons.items() if reason.startswith("This matches the weights")]
    return {key: to_plain(OmegaConf.select(resolved.config, key)) for key in keys}
