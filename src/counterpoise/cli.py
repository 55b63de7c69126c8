"""The `counterpoise` command. Its imports are deferred, so that help is instant."""

import io
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, CycloptsError, Parameter

from counterpoise import __version__
from counterpoise.errors import CounterpoiseError, CounterpoiseWarning, OptionError, printable
from counterpoise.notes import worded_for_study_file

if TYPE_CHECKING:
    from counterpoise.command.schema import Study

app = App(
    name="counterpoise",
    version=__version__,
    help="Causal inference by inverse probability weighting.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)


@Parameter(name="*", group="Reading a CSV or Excel file")
@dataclass(frozen=True)
class Reading:
    """How to read the data.

    Parameters
    ----------
    separator
        The character between cells.
    decimal
        The decimal mark: . or ,
    header_row
        The row that holds the column names, counted from 1.
    sheet
        The sheet of a workbook.
    """

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    header_row: int | None = None
    sheet: str | None = None


@Parameter(name="*", group="With a data file in place of a study file")
@dataclass(frozen=True)
class Quick:
    """A study in options.

    Parameters
    ----------
    treatment
        The treatment model, such as "a ~ x * z".
    outcome
        The outcome model, such as "y ~ a". Without it, the report is on the design alone.
    censoring
        A model of loss to follow-up. Repeat it for several causes.
    id
        The column that identifies the person.
    time
        The column that identifies the visit.
    treated
        The value that means treatment, if the values are not 0 and 1.
    estimand
        ATE, ATT, ATC, ATO or ATM.
    family
        The outcome's family: gaussian, binomial, poisson or cox.
    duration
        For cox with one row per person: the column of follow-up times.
    rows
        all, or last for an end-of-study outcome.
    missing
        error, drop or indicator.
    subset
        A condition that a person's first row must meet, such as "age >= 65".
    entry
        For people who enter late: reset (count time from each person's first row) or delayed.
    end
        The column of each person's last planned time.
    kind
        Whether a 0/1 outcome is an event or is repeated.
    leaving
        random, to state that people who leave without a censoring model do so at random.
    """

    treatment: str | None = None
    outcome: str | None = None
    censoring: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    treated: str | None = None
    estimand: str | None = None
    family: str | None = None
    duration: str | None = None
    rows: str | None = None
    missing: str | None = None
    subset: str | None = None
    entry: str | None = None
    end: str | None = None
    kind: str | None = None
    leaving: str | None = None


_AS_FOUND, _NO_OPTIONS = Reading(), Quick()


def _study(file: Path, quick: Quick, reading: Reading) -> "tuple[Study, str]":
    from counterpoise.command.starters import study_text
    from counterpoise.command.study import parse_study, read_study

    if file.suffix.lower() == ".toml":
        if (quick, reading) != (_NO_OPTIONS, _AS_FOUND):
            raise OptionError(f"{file} is a study file, so the options that describe a study go inside it.")
        return read_study(file)
    if quick.treatment is None:
        raise OptionError(f'{file} is not a .toml study file. For a data file, add --treatment "a ~ x + z".')
    given = asdict(quick)

    def keys(*names: str) -> dict[str, str]:
        return {name: given[name] for name in names}

    text = study_text(
        {"data": file.name, **keys("id", "time", "subset", "entry", "end", "missing"), **asdict(reading)},
        [
            ("[treatment]", {"formula": quick.treatment, **keys("treated", "estimand")}),
            *(("[[censoring]]", {"formula": formula}) for formula in quick.censoring),
            (
                "[outcome]",
                {"formula": quick.outcome, **keys("family", "rows", "duration", "kind", "leaving")},
            ),
        ],
    )
    return parse_study(text, "the options"), text


@app.command
def run(
    file: Path,
    /,
    *,
    out: Path = Path("results"),
    weights_csv: bool = False,
    tables: bool = False,
    plots: Literal["svg", "png", "pdf"] | None = None,
    fail_on_problem: bool = False,
    scheduler: Annotated[str | None, Parameter(group="Large cohorts")] = None,
    workers: Annotated[int | None, Parameter(group="Large cohorts")] = None,
    temp_dir: Annotated[Path | None, Parameter(group="Large cohorts")] = None,
    quick: Quick = _NO_OPTIONS,
    reading: Reading = _AS_FOUND,
) -> int:
    """Run a study, and write report.html, results.json and weights.parquet.

    Parameters
    ----------
    file
        A study file (.toml), or a data file with --treatment.
    out
        The folder to write to. By default, results.
    weights_csv
        Also write weights.csv.
    tables
        Also write each table as CSV.
    plots
        Also write each plot in this format.
    fail_on_problem
        Exit with status 1 if the diagnosis finds a problem.
    scheduler
        The address of a Dask scheduler.
    workers
        Start a Dask cluster of this many workers on this machine.
    temp_dir
        Where to keep the private copy of a streamed cohort.
    """
    from counterpoise.command import analysis, cohorts, executors, outputs

    study, text = _study(file, quick, reading)
    with executors.executor_for(scheduler, workers, temp_dir) as executor:
        opened = cohorts.open_study(study, file.parent, executor)
        inputs = [file, *opened[0].source.paths]
        outputs.check_destination(out, inputs, file.parent / study.data)
        _say(*opened[0].source.notes)
        report = analysis.run_study(study, opened, text)
        written = outputs.write_outputs(report, out, inputs, outputs.Wanted(weights_csv, tables, plots))
        print(f"\n{report!r}\n")
    _say(f"Wrote {', '.join(dict.fromkeys(name.split('/')[0] for name in written))} to {out}")
    return int(fail_on_problem and "problem" in report.table["severity"])


@app.command
def check(file: Path, /, *, quick: Quick = _NO_OPTIONS, reading: Reading = _AS_FOUND) -> None:
    """Check everything that a run would, without showing any estimate or writing any file.

    Parameters
    ----------
    file
        A study file (.toml), or a data file with --treatment.
    """
    from counterpoise.command import analysis, cohorts

    study, text = _study(file, quick, reading)
    opened = cohorts.open_study(study, file.parent, None)
    _say(*opened[0].source.notes)
    _say(
        *analysis.describe_design(analysis.run_study(study, opened, text)),
        "The study is valid, and will run.",
    )


@app.command
def init(data: Path, /, *, out: Path = Path("study.toml"), reading: Reading = _AS_FOUND) -> None:
    """Write a commented study file for a data file.

    Parameters
    ----------
    data
        A CSV, Excel, Stata, SAS, SPSS, Parquet or Arrow file.
    out
        The file to write. By default, study.toml.
    """
    from counterpoise.command.starters import draft_study
    from counterpoise.reading.files import DataFile

    draft_study(DataFile(data, **asdict(reading)), out)
    _say(f"Wrote {out}. Edit it, and then: counterpoise run {out}")


@app.command
def example(name: Literal["nhefs", "wagepan", "trials"] = "nhefs", /, *, out: Path = Path()) -> None:
    """Write an example's study file and data.

    Parameters
    ----------
    name
        nhefs (one decision, the default), wagepan (repeated decisions) or trials (simulated target trials).
    out
        The folder to write to. By default, this one.
    """
    from counterpoise.command.starters import example_files, write_new

    write_new(example_files(name, out))
    _say(f"Wrote {name}.toml and {name}.csv. Next: counterpoise run {out / f'{name}.toml'}")


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 for a problem under --fail-on-problem, or 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings(), worded_for_study_file():
        warnings.simplefilter("default", CounterpoiseWarning)
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            return int(app(arguments, exit_on_error=False, print_error=False) or 0)
        except (CounterpoiseError, CycloptsError) as error:
            _complain("error", error)
            return 2
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            sys.stdout = io.StringIO()
            return 141
        except KeyboardInterrupt:
            return 130
