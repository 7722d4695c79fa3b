"""The command line: the only place that parses arguments or exits.

A command's module is imported only to run it, so that `--help` and a bad config answer at once.
"""

import _thread
import argparse
import gc
import io
import math
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from torchface import __version__
from torchface.commands import FAILED, INTERRUPTED
from torchface.errors import DataWarning, InputError, format_exception


def _parse_eyes(text: str) -> list[list[float]]:
    values = [float(field) for field in text.split(",")]
    if len(values) != 4 or not all(map(math.isfinite, values)):
        raise argparse.ArgumentTypeError("expected X,Y,X,Y")
    return [values]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchface", description="Gabor face verification and class-separability analysis."
    )
    parser.add_argument("--version", action="version", version=f"torchface {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(
        name: str, handler: str, summary: str, has_json: bool = True
    ) -> argparse.ArgumentParser:
        """`handler` is "module:function", in this package."""
        aliases = ["enroll"] if name == "enrol" else []
        command = commands.add_parser(name, aliases=aliases, help=summary, description=summary)
        command.set_defaults(command=name, handler=handler)
        if has_json:
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    for name, handler, summary in (
        ("evaluate", "experiments:run_evaluate", "run a study and write its report"),
        ("train", "models:run_train", "fit a verifier and save it as one file"),
    ):
        command = add_command(name, handler, summary, has_json=False)
        command.add_argument("config", help="a YAML file, or a shipped config such as quickstart")
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value")

    command = add_command("compare", "experiments:run_compare", "compare finished runs")
    command.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="output directories")
    command.add_argument("--output", type=Path, metavar="DIR", help="default: runs/compare-<time>")

    model_commands = {}
    for name, summary in {
        "verify": "decide whether an image shows the named subject (exit 0) or not (exit 1)",
        "identify": "name the enrolled subject in each image, or nobody",
        "match": "decide whether two images show the same subject (exit 0) or not (exit 1)",
        "enrol": "add a subject to a model, without training again",
        "remove": "delete a subject from a model",
        "calibrate": "set the thresholds for match and for subjects enrolled after training",
    }.items():
        model_commands[name] = command = add_command(name, f"models:run_{name}", summary)
        command.add_argument("model", type=Path)
        command.add_argument(
            "--config",
            dest="module_config",
            metavar="FILE",
            help="names the model's feature module",
        )
        command.add_argument("--detector-weights", type=Path, metavar="FILE")
        command.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
        if name in ("verify", "enrol", "remove"):
            command.add_argument("name")
        if name in ("verify", "identify", "enrol"):
            command.add_argument(
                "--eyes", type=_parse_eyes, metavar="X,Y,X,Y", help="in place of detecting them"
            )
        if name in ("verify", "identify", "match"):
            command.add_argument("--threshold", type=float, help="in place of the model's")
        if name in ("identify", "match", "enrol"):
            command.add_argument("images", nargs=2 if name == "match" else "+", metavar="image")
    model_commands["verify"].add_argument("image")
    model_commands["enrol"].add_argument(
        "--force", action="store_true", help="even if the images match an enrolled subject"
    )
    command = model_commands["calibrate"]
    command.add_argument("path", nargs="?", help="a directory or manifest of 15 or more subjects")
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="data keys")
    command.add_argument(
        "--same-source", action="store_true", help="new images come from the training source"
    )
    command.add_argument("--false-match-rate", type=float, metavar="RATE", help="default: 0.01")

    command = add_command(
        "inspect", "inspection:run_inspect", "describe a data set, and list its errors"
    )
    command.add_argument("path", help="a directory or a manifest")
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="data keys")
    command.add_argument("--layout", help="as data.layout")
    command.add_argument("--sheet", type=Path, metavar="PNG", help="draw the prepared faces")

    command = add_command(
        "metrics", "inspection:run_metrics", "compute error rates from bob's or pyeer's score files"
    )
    command.add_argument("file", type=Path, help="bob's CSV file, or pyeer's mated scores")
    command.add_argument("non_mated_file", type=Path, nargs="?", help="pyeer's non-mated scores")
    command.add_argument("--fmr", type=float, nargs="+", default=[0.01, 0.001])
    return parser


def _run_command(options: argparse.Namespace) -> int:
    if "config" in options:
        from torchface.config import load_config

        options.settings = load_config(options.config, options.overrides, options.command)
    # The imports create many objects that live until exit. Hiding them from the garbage
    # collector shortens both start-up and exit. A caller that has loaded torch is left as it is.
    if is_new_process := "torch" not in sys.modules:
        gc.disable()
    handler = resolve_name(f"torchface.commands.{options.handler}")
    if is_new_process:
        gc.freeze()
        gc.enable()
    from torchface.backend.memory import tune_allocator

    tune_allocator()
    return handler(options)


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on Ctrl-C or SIGTERM, and again if a library discards it.

    The exception is lost if it is raised in a weakref callback, or in Python code whose C caller
    clears errors, as NumPy's dtype conversion does. So its finaliser repeats the signal. That is a
    builtin, since the new exception would be lost in a Python finaliser too.
    """

    class Interrupt(KeyboardInterrupt):
        __del__ = staticmethod(partial(_thread.interrupt_main, signal.SIGTERM))

    def raise_interrupt(*_: object) -> None:
        raise Interrupt

    previous_handlers = {
        number: signal.signal(number, raise_interrupt)
        for number in (signal.SIGINT, signal.SIGTERM)
        # A shell's background jobs ignore Ctrl-C.
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        del Interrupt.__del__
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _print_error(message: str, error: BaseException, status: int = FAILED) -> int:
    message = "\n".join([message, *getattr(error, "__notes__", ())])  # such as how to resume
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{message}\n")):
        try:
            print(end=text, file=stream, flush=True)
        except OSError:  # Python would flush again at exit, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash a plain ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    options, remaining = parser.parse_known_args(arguments)
    if remaining and (
        "overrides" not in options or any(argument.startswith("-") for argument in remaining)
    ):
        parser.error(f"unrecognized arguments: {' '.join(remaining)}")
    if remaining:  # argparse leaves those that follow an option
        options.overrides = [*options.overrides, *remaining]
    try:
        with _interrupt_on_signals(), warnings.catch_warnings():
            warnings.simplefilter("always", DataWarning)
            warnings.showwarning = lambda message, *_: print(f"note: {message}", file=sys.stderr)
            status = _run_command(options)
        sys.stdout.flush()  # output that cannot be written is a failure
        return status
    except KeyboardInterrupt as error:
        return _print_error("interrupted", error, INTERRUPTED)
    except (InputError, OSError) as error:
        return _print_error(f"error: {error}", error)
    except BaseException as error:  # Python's own status would be 1, which means "rejected"
        if os.environ.get("TORCHFACE_DEBUG"):
            traceback.print_exc()
        return _print_error(f"error: {format_exception(error)}", error)
