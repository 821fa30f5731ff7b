"""The command line: arguments and printing.

Each command is a module with `add_arguments(parser)` and `run(arguments) -> int`. Its top level imports nothing heavy.
"""

import argparse
import errno
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from memdet import __version__
from memdet.cli.peers_words import refuse_peers_command, refuse_peers_words
from memdet.errors import MemdetError
from memdet.files import NO_ROOM
from memdet.log import notes_to

COMMANDS = {
    "train": "train a detector; with no arguments, a short demo",
    "plan": "predict a run's GPU memory and time, and choose settings that fit",
    "check": "count a dataset and list its problems",
    "convert": "write a dataset in another format, with its images and splits",
    "eval": "score a trained run",
    "compare": "show runs side by side: their scores, their time and the settings that differ",
    "audit": "rank the labels that a trained run suggests are wrong",
    "predict": "find objects in images and videos",
    "export": "write a run as ONNX, or for transformers or detectron2",
    "presets": "compare the models on your card and data, and recommend one",
    "doctor": "check this machine's GPU and PyTorch",
}
INTERRUPTED = 130
NO_TEMPORARY_FOLDER = "No usable temporary directory"  # how `tempfile` reports a full disk


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A failure that is understood prints one message, and no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a Windows pipe cannot encode every class or file name
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _run_command(_choose_command(words[:1]), words[1:])
        print(end="", flush=True)  # it may lead to a file on a full disk
        return status
    except MemdetError as error:
        print(f"memdet: {error}", file=sys.stderr)
        return error.exit_status
    except (OSError, RuntimeError) as error:
        explanation = _explain(error)
        if explanation is None:
            raise
        print(f"memdet: {explanation}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        _drop_unwritable_output()


def _run_command(name: str, words: list[str]) -> int:
    command = import_module(f"memdet.cli.{name}")
    parser = argparse.ArgumentParser(prog=f"memdet {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    with notes_to(logging.StreamHandler(), propagate=True):
        refuse_peers_words(name, parser, words)
        return command.run(parser.parse_intermixed_args(words))


def _explain(error: OSError | RuntimeError) -> str | None:
    """Return the message for a failure of the disk or of the card's memory, and None for any other."""
    if isinstance(error, OSError):
        if error.filename is not None:
            return f"{error.filename}: {error.strerror}."
        if error.errno in (*NO_ROOM, errno.EPIPE) or NO_TEMPORARY_FOLDER in str(error):
            return f"The output could not be written: {error.strerror}."
        return None

    from memdet.memory.limit import is_out_of_memory

    if not is_out_of_memory(error):
        return None
    cause = str(error).partition(" If reserved")[0]  # what follows is PyTorch's advice, which memdet has taken already
    advice = "Close what else uses the card (`memdet doctor` shows what is free), or take a smaller preset."
    return f"Out of memory. {cause}\n{advice}"


def _drop_unwritable_output() -> None:
    """Python would try to write it once more as it exits, and report the failure again."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _choose_command(first_word: list[str]) -> str:
    parser = argparse.ArgumentParser(prog="memdet", description="Train object detectors on one consumer GPU.")
    parser.add_argument("--version", action="version", version=f"memdet {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    refuse_peers_command(parser, first_word)
    return parser.parse_args(first_word or ["--help"]).command
