"""One offline page about an analysis."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import polars as pl
from markupsafe import Markup, escape

from counterpoise.data.output import replacing
from counterpoise.effects.sensitivity import Analysis
from counterpoise.entry import expect, public
from counterpoise.errors import printable
from counterpoise.reporting import words
from counterpoise.reporting.contents import Contents, gather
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

    heading: str
    contents: Contents
    study: str | None = None

    @property
    def _table(self) -> pl.DataFrame:
        return pl.DataFrame(self.contents.results["diagnose"][0].table)

    def __repr__(self) -> str:
        main, findings = self.contents.main, self.contents.results["diagnose"][0]
        return "\n\n".join([printable(self.heading), *([repr(main)] if main else []), repr(findings)])

    @cached_property
    def sections(self) -> list[Section]:
        """The tables and plots, in order."""
        return sections(self.contents)

    @cached_property
    def provenance(self) -> dict[str, str]:
        """The versions, and the data's hash."""
        return words.provenance(self.contents.weights)

    @cached_property
    def html(self) -> str:
        contents, cohort = self.contents, self.contents.weights.cohort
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
        cautions = [caution for result in contents.results.get("msm", []) for caution in result.cautions]
        findings = sorted(
            [*self._table.rows(), *(("warning", "outcome model", text) for text in cautions)],
            key=lambda row: "pwn".index(row[0][0]),
        )
        return environment.get_template("report.html").render(
            title=printable(self.heading),
            estimate=words.estimate_lines(contents.main) if contents.main else None,
            findings=findings,
            problems=sum(row[0] == "problem" for row in findings),
            analysed=words.analysed(contents),
            reading=cohort.source.notes,
            sections=self.sections,
            methods=words.methods(contents),
            provenance=self.provenance,
            study=self.study and "\n".join(map(printable, self.study.expandtabs().splitlines())),
        )

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page, whole or not at all."""
        page = self.html
        with replacing(path, self.contents.weights.cohort.source.paths) as draft:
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
def report(result: Analysis | Weights, *extras: Any, title: str | None = None) -> Report:
    """Write up an analysis: the estimate, the findings, every diagnostic, and a methods paragraph.

    Parameters
    ----------
    result : Msm, Effect, RiskCurves or Weights
        Weights alone give a report on the design.
    *extras
        Further results to include, such as a comparison, a search, a test, or a balance table to use
        in place of the usual one.
    title : str, optional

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
        (Weights, *Analysis.__args__),
        "weights, or a result from cp.msm, cp.effect, cp.contrast or cp.risk_curves",
    )
    contents = gather(result, extras)
    exposure = contents.weights.model.fitted.response.node.text
    default = (
        f"Weighting for {exposure}: the design"
        if contents.main is None
        else f"The effect of {exposure} on {contents.main.outcome_name}"
    )
    return Report(str(title or default), contents)
