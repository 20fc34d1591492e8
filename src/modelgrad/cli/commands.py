"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import logging
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import modelgrad as mg
from modelgrad import settings
from modelgrad.cli import messages
from modelgrad.cli.flags import flag, flags, given
from modelgrad.cli.outputs import check_file, check_run, check_table
from modelgrad.cli.reading import READING, reading_flags
from modelgrad.errors import InputError
from modelgrad.settings import Range

PATH = click.Path(path_type=Path, readable=False)
# The key under which a command leaves advice on how to go on if it is cut short.
GO_ON = "modelgrad.go_on"


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # As for a script, "module:Env-v0" finds a module in the current folder.
        sys.path.append(str(Path.cwd()))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_, **__: click.echo(
                    f"Warning: {text}", err=True
                )
                return super().invoke(ctx)
        except InputError as error:
            click.echo(error, err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo(f"\nStopped. {ctx.meta.get(GO_ON, '')}".rstrip(), err=True)
            ctx.exit(130)
        except Exception as error:
            # Most often a fault in the user's environment, for which they need the traceback.
            if GO_ON in ctx.meta:
                error.add_note(ctx.meta[GO_ON])
            raise


def output(metavar: str, help: str, required: bool = True) -> Any:
    return click.option("--out", type=PATH, metavar=metavar, required=required, help=help)


overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace what is there.")


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="modelgrad", prog_name="modelgrad")
def main() -> None:
    """Learn a model of a system from a little experience, and train a controller through it.

    \b
    With an environment:
      modelgrad train Pendulum-v1 --steps 600 --out runs/pendulum
    With a log:
      modelgrad fit rig.csv --states T --actions heater --out runs/rig
      modelgrad control runs/rig --track T
    """


@main.command()
@click.argument("env")
@output("RUN", "The folder for the run. Every step reaches it as it is taken.")
@click.option("--resume", is_flag=True, help="Go on with the run in that folder.")
@overwrite_flag
@flag("data", str, "Earlier experience: a table from collect, minari:ID, or a run.")
@flag("start", str, "A controller known to be safe: module:name, or a run.")
@flags(settings.TrainSettings)
@click.option("--tensorboard", type=PATH, metavar="FOLDER", help="Log each round for TensorBoard.")
def train(env: str, out: Path, **options: Any) -> None:
    """Learn a controller for an environment, in one go.

    It collects, fits and controls, round after round. ENV is a Gymnasium id, or module:Name-v0
    for one of your own.
    """
    if not options["resume"]:
        check_run(out, options["overwrite"], resumable=True)
    _if_stopped(messages.how_to_resume(sys.argv[1:]))
    messages.trained(mg.train(env, out=out, **given(options)), out)


@main.command()
@click.argument("env")
@output("FILE", "The table to write: .csv, .tsv, .parquet, .xlsx or .npz.")
@overwrite_flag
@flags(settings.CollectSettings)
def collect(env: str, out: Path, overwrite: bool, **options: Any) -> None:
    """Act at random in an environment, and write a table."""
    check_table(out, overwrite)
    _if_stopped(f"The steps taken so far are in {out}.")
    messages.collected(mg.collect(env, out=out, overwrite=overwrite, **given(options)), out)


@main.command()
@flag("bounds", Mapping[str, Range], "The range of each action.")
@output("FILE", "The table to write: .csv, .tsv, .parquet, .xlsx or .npz.")
@overwrite_flag
@flag("rows", int, "The length of the signal.")
@flag("hold", tuple[int, int], "For how many rows a level is held.")
@flag("dt", float, "Seconds from row to row. It adds a time column.")
@flag("rate", float | Mapping[str, float], "The most an action may change from row to row.")
@flag("seed", int, "One seed gives one signal.")
def excite(bounds: Any, out: Path, overwrite: bool, **options: Any) -> None:
    """Write a test signal to run on a rig."""
    from modelgrad.data.tables.writing import write_table

    check_table(out, overwrite)
    signal = mg.excite(bounds, **given(options))
    write_table(signal, out, overwrite)
    messages.excited(signal, list(bounds), out)


@main.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@output("RUN", "The folder for the model and its report.")
@overwrite_flag
@reading_flags
@flags(settings.FitSettings)
def fit(files: tuple[str, ...], out: Path, overwrite: bool, **options: Any) -> None:
    """Learn a model from logs, and report how far it can be trusted.

    A table from collect needs no flags to name its columns.
    """
    check_run(out, overwrite)
    data = mg.read(files, **given({name: options.pop(name) for name in READING}))
    messages.was_read(data)
    model = mg.fit(data, **given(options))
    model.save(out, overwrite)
    messages.fitted(model, out)


@main.command()
@click.argument("run", type=PATH)
@click.argument("file")
@output("FILE", "A table for the real and the predicted states.", required=False)
@overwrite_flag
@flag("start", int, "The rows of each episode that the model is given. By default, all it needs.")
@reading_flags
def simulate(run: Path, file: str, out: Path | None, overwrite: bool, **options: Any) -> None:
    """Predict another log with the model, and give the error.

    The model runs freely from each episode's first rows. The log is read as the run's own was,
    so flags for columns are only for a log with other names.
    """
    if out:
        check_table(out, overwrite)
    result = mg.simulate(_model(run), file, **given(options))
    if out:
        result.write(out, overwrite)
    messages.simulated(result, out)


@main.command()
@click.argument("run", type=PATH)
@output("RUN", "A new folder. By default the controller is added to the run.", required=False)
@overwrite_flag
@flags(settings.ControlSettings)
def control(run: Path, out: Path | None, overwrite: bool, **options: Any) -> None:
    """Train a controller inside the model, with no real step."""
    from modelgrad.runs import update

    if out:
        check_run(out, overwrite)
    # What control logs is also among its notes, which are printed at the end.
    logging.getLogger("modelgrad").addHandler(logging.NullHandler())
    agent = mg.control(_model(run), **given(options))
    if out:
        agent.save(out, overwrite)
    messages.controlled(agent, out or run, earlier=None if out else update(run, agent))


@main.command()
@click.argument("run", type=PATH)
@flag("env", str, "The environment. By default, the one that the run's data came from.")
@click.option("--video", type=PATH, metavar="FILE", help="Film the first episode: .mp4 or .gif.")
@overwrite_flag
@flags(settings.EvaluateSettings)
def evaluate(run: Path, overwrite: bool, **options: Any) -> None:
    """Test the controller in the real environment."""
    from modelgrad.runs import update

    if options["video"]:
        check_file(options["video"], overwrite)
    agent = _agent(run)
    result = mg.evaluate(agent, **given(options))
    messages.evaluated(result, agent.metrics[-1], options["video"])
    update(run, agent)
    messages.handed_over(agent, run)


@main.command()
@click.argument("run", type=PATH)
@click.argument("file", type=PATH)
@overwrite_flag
@click.option("--force", is_flag=True, help="Export a controller that would be refused.")
def export(run: Path, file: Path, overwrite: bool, force: bool) -> None:
    """Write the controller as FILE.onnx, FILE.c or FILE.fmu."""
    written = [file, file.with_suffix(".h")] if file.suffix.lower() == ".c" else [file]
    for path in written:
        check_file(path, overwrite)
    agent = _agent(run)
    agent.export(file, force=force, overwrite=overwrite)
    messages.exported(agent, written)


@main.command()
@click.argument("env")
@click.argument("more_methods", metavar="[METHOD]...", nargs=-1)
@output("FOLDER", "For the scores and the report.  [default: runs/compare-ENV]", required=False)
@click.option("--overwrite", is_flag=True, help="Repeat finished runs too.")
@flags(settings.CompareSettings)
def compare(env: str, more_methods: tuple[str, ...], out: Path | None, **options: Any) -> None:
    """Draw the learning curves of several methods and seeds."""
    out = out or Path("runs", "compare-" + re.sub(r"[^\w.-]", "-", env))
    options["methods"] = [*(options["methods"] or ()), *more_methods] or None
    _if_stopped(f"Finished runs are kept in {out}. The same command does the others.")
    comparison = mg.compare(env, out=out, **given(options))
    messages.compared(comparison, out)
    if len(comparison.failures) == len(comparison.runs):
        sys.exit(1)


def _if_stopped(advice: str) -> None:
    click.get_current_context().meta[GO_ON] = advice


def _model(run: Path) -> mg.Model:
    loaded = mg.load(run)
    model = loaded.model if isinstance(loaded, mg.Agent) else loaded
    if model is None:
        raise InputError(f"{run} holds no model. One comes from fit, or from train with gradient.")
    return model


def _agent(run: Path) -> mg.Agent:
    loaded = mg.load(run)
    if not isinstance(loaded, mg.Agent):
        raise InputError(
            f"{run} holds a model but no controller. Make one: {messages.line('control', run)}"
        )
    return loaded
