"""One offline page about an analysis."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
from markupsafe import Markup, escape

from counterpoise.data.output import replacing
from counterpoise.effects.analysis import Estimated, analysis_of
from counterpoise.effects.curves import RiskCurves
from counterpoise.effects.means import Effect
from counterpoise.effects.msm import Msm
from counterpoise.entry import check_number, expect, public
from counterpoise.errors import OptionError, printable
from counterpoise.reporting import words
from counterpoise.reporting.contents import Contents, gather
from counterpoise.reporting.disclosure import withhold
from counterpoise.reporting.sections import Exhibit, Section, sections
from counterpoise.result import Result, html_table
from counterpoise.weighting.weights import Weights

_HEADERS = {
    "std_error": "Std. error", "conf_low": "95% low", "conf_high": "95% high",
    "p_value": "p", "df": "df", "n": "n",
    "smd_unweighted": "SMD before", "smd": "SMD after", "correlation_unweighted": "Correlation before",
    "correlation": "Correlation after", "ks": "KS", "ess": "ESS", "aic": "AIC", "p01": "1%", "p25": "25%",
    "p75": "75%", "p99": "99%", "top_1_percent": "Top 1% share", "n_arm": "In the arm", "e_value": "E-value",
    "e_value_interval": "E-value of the interval", "cv_log_loss": "CV log loss",
}  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """A report. `.table` holds its findings, and `.html` the page, which has no scripts and names nobody."""

    _heading: str
    _contents: Contents
    _study: str | None = None

    @property
    def _table(self) -> pl.DataFrame:
        return pl.DataFrame(self._contents.results["diagnose"][0].table)

    def __repr__(self) -> str:
        contents = self._contents
        shown = dict.fromkeys([contents.answer, contents.main, contents.results["diagnose"][0]])
        return "\n\n".join([printable(self._heading), *(repr(own) for own in shown if own is not None)])

    @cached_property
    def _sections(self) -> list[Section]:
        """The tables and plots, in order."""
        return sections(self._contents)

    @cached_property
    def _provenance(self) -> dict[str, str]:
        """The versions, and the data's hash."""
        return words.provenance(self._contents.scheme)

    @cached_property
    def html(self) -> str:
        contents, cohort = self._contents, self._contents.scheme.cohort
        own_names = {cohort.time, *cohort.store.loaded}

        def table(frame: pl.DataFrame) -> Markup:
            headers = [
                c
                if c in own_names
                else _HEADERS.get(c, c.replace("_", " ").capitalize() if c.isidentifier() else c)
                for c in frame.columns
            ]
            return Markup(html_table(frame, headers, digits=3))

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("counterpoise.reporting", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(prose=_prose, table=table, plot=_svg)
        findings, answer = self._table.rows(), contents.answer
        return environment.get_template("report.html").render(
            title=printable(self._heading),
            estimate=answer and words.estimate_lines(answer, contents.withheld.get(answer, "")),
            findings=findings,
            problems=sum(row[0] == "problem" for row in findings),
            analysed=words.analysed(contents),
            reading=cohort.source.notes,
            sections=self._sections,
            methods=words.methods(contents),
            provenance=self._provenance,
            study=self._study and "\n".join(map(printable, self._study.expandtabs().splitlines())),
        )

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page, whole or not at all, to a file whose name ends in .html or .htm."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise OptionError(
                f"A report is written as HTML, so it cannot be saved as {path}. End the name in .html. For "
                "a PDF, print that page from a browser."
            )
        page = self.html
        with replacing(path, self._contents.scheme.cohort.source.paths) as draft:
            draft.write_text(page, encoding="utf-8")


def _prose(text: str) -> Markup:
    """Escaped text, with what stands in backticks set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _svg(exhibit: Exhibit) -> Markup:
    from counterpoise import style

    assert exhibit.draw is not None
    drawing = style.render(exhibit.draw(), "svg").decode()
    return Markup(drawing[drawing.index("<svg") :])


@public
def report(
    result: Msm | Effect | RiskCurves | Weights, *extras: Any, title: str | None = None, min_people: int = 5
) -> Report:
    """Write up an analysis: the estimate, the findings, every diagnostic, and a methods paragraph.

    Parameters
    ----------
    result : Msm, Effect, RiskCurves or Weights
        Weights alone give a report on the design.
    *extras
        Further results to include, such as a comparison, a search, a test, or a balance table to use
        in place of the usual one.
    title : str, optional
    min_people : int
        A statistic of covariates or outcomes that describes fewer people than this is withheld.

    Returns
    -------
    Report

    Examples
    --------
    >>> import counterpoise as cp, tempfile
    >>> weights = cp.weigh(cp.fit("a ~ l + age * sex", cp.simulate(500, times=1, seed=1)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     cp.report(cp.effect(weights, "y")).save(f"{folder}/report.html")
    """
    expect(
        result,
        (Weights, Estimated),
        "weights, or a result from cp.msm, cp.effect, cp.contrast or cp.risk_curves",
    )
    check_number("min_people", min_people, 1, 1e9, whole=True)
    contents = withhold(gather(result, extras), min_people)
    exposure = contents.scheme.protocol.main.response.text
    default = (
        f"Weighting for {exposure}: the design"
        if contents.main is None
        else f"The effect of {exposure} on {analysis_of(contents.main).outcome.node.text}"
    )
    return Report(str(title or default), contents)
