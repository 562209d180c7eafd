"""How the command starts and ends: streams, signals, warnings and exit codes."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

import typer

from betahat.base.errors import BetahatError, BetahatWarning
from betahat.cli import output
from betahat.cli.commands import app

# What a shell reports for a process ended by Ctrl-C or a closed pipe: 128 plus the signal.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main() -> None:
    """Run the command line as a whole process."""
    # Importing makes many objects and no garbage, so collecting at the usual pace is wasted time.
    gc.set_threshold(200_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=output.LENIENT)
    status = _run_until_signalled(sys.argv[1:])
    if status:
        # Python would try to flush a stdout that has failed once more, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gc.freeze()  # spares the collections at exit
    sys.exit(status)


def _run_until_signalled(arguments: Sequence[str]) -> int:
    """Run a command. Ctrl-C or `kill` unwinds it, which removes its drafts and spools."""
    statuses: list[int] = []

    def unwind(number: int, _: object) -> None:
        statuses.append(128 + number)
        sys.exit(statuses[0])

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as Ctrl-C is in a background job
            signal.signal(number, unwind)
    try:
        statuses.append(run(arguments))
    except BaseException:
        # If the signal finds Polars calling Python, it raises an error of its own instead.
        if not statuses:
            raise
    return statuses[0]


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    command = typer.main.get_command(app)
    arguments = list(arguments) or ["--help"]
    chosen = getattr(command, "commands", {}).get(arguments[0], command)
    flags = {option.name: option.opts[0] for option in chosen.params if option.opts[0][0] == "-"}
    with warnings.catch_warnings(), output.using_flags(flags):
        warnings.simplefilter("always", BetahatWarning)
        warnings.showwarning = lambda message, *_, **__: output.say("Warning", str(message))
        try:
            with command.make_context("betahat", arguments) as context:
                command.invoke(context)
        except typer.Exit as done:
            return done.exit_code
        except KeyboardInterrupt:
            return _INTERRUPTED
        except BrokenPipeError:
            return _PIPE_CLOSED
        except typer.TyperException as misuse:
            name = "betahat" if chosen is command else f"betahat {chosen.name}"
            output.say("Error", f"{misuse.format_message()} See `{name} --help`.")
            return misuse.exit_code
        except BetahatError as refusal:
            output.say("Error", str(refusal))
        except MemoryError:
            output.say("Error", "There is not enough memory. Use fewer columns or levels.")
        except OSError as error:
            output.say("Error", f"Reading or writing failed: {error.strerror or error}.")
        else:
            return 0
    return 1
