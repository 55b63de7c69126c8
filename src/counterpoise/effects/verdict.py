"""An estimate's findings: those of its weights, and its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import polars as pl

from counterpoise.diagnostics.finding import Finding
from counterpoise.diagnostics.findings import SEVERITIES, Findings, diagnose, ranked
from counterpoise.errors import CounterpoiseError, count
from counterpoise.notes import Note, Severity, cautions_in
from counterpoise.protocol.outcomes import Outcome
from counterpoise.result import Result
from counterpoise.weighting.weights import Weights

_OFTEN = 0.25  # of the imputations
_CHECKS = {"variance": "interval"}


def diagnose_for(weights: Weights, outcome: Outcome) -> list[Finding]:
    """The findings of some weights, as they bear on an estimate that has passed the protocol's questions."""
    try:
        table = diagnose(
            weights,
            event=f"{outcome.request.ending.source} == 1"
            if outcome.request.competing and outcome.kind
            else outcome.node.source
            if outcome.kind == "event"
            else None,
        ).table
    except CounterpoiseError as error:
        return [Finding("warning", "weights", f"The weights could not be checked. {error.anonymous}")]
    found = [Finding(*row) for row in table.select(Finding._fields).iter_rows()]
    # An estimate is refused if it needs an arm that is missing, so any such arm is one that it does not need.
    return [
        own._replace(severity="note") if own[:2] == ("problem", "positivity") else own
        for own in found
        if not (own.check == "follow-up" and outcome.request.leaving == "random")
    ]


def verdict(found: Iterable[Finding], notes: Iterable[str]) -> Findings:
    """Findings, joined by the cautions among some notes."""
    own = [Finding(note.severity, _CHECKS.get(note.topic, note.topic), note) for note in cautions_in(notes)]
    return ranked({finding.message: finding for finding in (*own, *found)}.values())


def verdict_on_imputations(each: Sequence[Findings]) -> Findings:
    """The worst imputation's findings. A problem that only a few have may be chance, and is a warning."""
    worst = max(each, key=lambda own: [own.table.filter(severity=severity).height for severity in SEVERITIES])
    n = sum(own.has_problem for own in each)
    found = [Finding(*row) for row in worst.table.iter_rows()]
    severity: Severity = "problem" if n >= _OFTEN * len(each) else "warning"
    where = f"{n} of {len(each)} imputations have a problem. In the worst: "
    return ranked(
        Finding(severity, own.check, where + own.message) if own.severity == "problem" else own
        for own in found
    )


def describe_pooling(m: int) -> Note:
    """What pooling did."""
    return Note(
        f"Results from {m} imputations are pooled by Rubin's rules. Values are taken to be missing at "
        "random.",
        "data",
    )


class Judged(Result):
    """A result that is never shown without its problems."""

    @property
    def findings(self) -> Findings:
        """What the checks find."""
        raise NotImplementedError

    def _abridged(self) -> tuple[pl.DataFrame, tuple[str, ...]]:
        (table, notes), found = super()._abridged(), self.findings.table
        problems = found.filter(severity="problem")["message"].to_list()
        unseen = sum(text not in notes for text in found.filter(severity="warning")["message"])
        pointer = [f"See .findings for {count(unseen, 'warning')}."] if unseen else []
        return table, (
            *(f"PROBLEM: {text}" for text in problems),
            *(own for own in notes if own not in problems),
            *pointer,
        )

    def _titled(self, title: str) -> str:
        """A plot's title, which owns up to any problems."""
        n = self.findings.table.filter(severity="problem").height
        return f"{title}\n(the checks found {count(n, 'problem')})".strip() if n else title
