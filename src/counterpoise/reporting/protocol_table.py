"""The target trial's protocol, written from what was run."""

from __future__ import annotations

import polars as pl

from counterpoise.effects.analysis import Estimated, analysis_of
from counterpoise.errors import count
from counterpoise.protocol.copies import Clones, Copies, Trials
from counterpoise.result import Table
from counterpoise.weighting.scheme import Scheme


def protocol_table(scheme: Scheme, main: Estimated | None) -> Table:
    """The usual table of a target trial emulation, for clones or trials."""
    copies, protocol = scheme.copies, scheme.protocol
    assert copies is not None
    copier, times = copies.copier, copies.cohort.times
    subset = protocol.cohort.enrolment.subset
    whom = f"People for whom {subset}" if subset else "Everyone in the data"
    rows = (
        _of_trials(copies, copier, protocol.main.response.text, whom)
        if isinstance(copier, Trials)
        else _of_clones(copies, whom)
    )
    outcome = analysis_of(main).outcome if main else None
    ends = ["a deviation from the strategy"] if not isinstance(copier, Trials) or copier.per_protocol else []
    ends += [f"loss ({source.response.text})" for source in protocol.losses]
    ends += ["the event"] if outcome and outcome.is_hazard else []
    ends += ["the competing event"] if outcome and outcome.request.competing else []
    rows["Follow-up"] = f"From time zero, for up to {count(len(times), 'row')}" + (
        f", or until the first of: {'; '.join(ends)}." if ends else "."
    )
    rows["Outcome"] = "None was given."
    analysis = "Inverse probability weighting."
    if main and outcome:
        competing = f", with {outcome.request.competing.text} competing" if outcome.request.competing else ""
        rows["Outcome"] = f"{outcome.node.text}{', an event' if outcome.is_hazard else ''}{competing}."
        model = (
            f"The weighted outcome model {outcome.formula.text}."
            if outcome.request.function == "msm"
            else f"{main.title}."
        )
        analysis = f"{model.replace('`', '')} {analysis_of(main).inference.plan.description.replace('`', '')}"
    rows["Analysis"] = analysis
    order = (
        "Eligibility",
        "Strategies",
        "Assignment",
        "Time zero",
        "Follow-up",
        "Outcome",
        "Contrast",
        "Analysis",
    )
    return Table("The protocol", pl.DataFrame({"component": order, "as_run": [rows[name] for name in order]}))


def _of_clones(copies: Copies, whom: str) -> dict[str, str]:
    assert isinstance(copies.copier, Clones)
    strategies = (
        name if name == rule.name else f"{name}: {rule.name}"
        for name, rule in zip(copies.names, copies.copier.rules, strict=True)
    )
    return {
        "Eligibility": f"{whom}.",
        "Strategies": f"{'; '.join(strategies)}.",
        "Assignment": (
            "Each person is cloned into every strategy. Weights stand in for the clones that deviate."
        ),
        "Time zero": "Each person's first analysed row.",
        "Contrast": f"The per-protocol effect, against {copies.names[-1]}.",
    }


def _of_trials(copies: Copies, trials: Trials, treatment: str, whom: str) -> dict[str, str]:
    start = f"Start {treatment} " + (
        f"within {count(trials.grace + 1, 'row')}" if trials.grace else "at time zero"
    )
    strategies = (
        f"{start} and stay on it (arm 1), or never take it (arm 0)."
        if trials.per_protocol
        else f"{start} (arm 1), or do not (arm 0)."
    )
    adjusted = "weights adjust" if copies.first_weighted else "the outcome model adjusts"
    effect = "per-protocol" if trials.per_protocol else "intention-to-treat"
    return {
        "Eligibility": f"{whom}, on each row where {trials.eligible.text}.",
        "Strategies": strategies
        + (f" A deviation is excused where {trials.excused.text}." if trials.excused else ""),
        "Assignment": "Each eligible row is cloned into both arms."
        if trials.grace
        else f"By the treatment on that row, and {adjusted} for confounding.",
        "Time zero": "Each eligible row starts a trial, so a person can be in many.",
        "Contrast": (
            f"The {effect} effect, over "
            f"{'the rows where treatment was started' if copies.focal == 1 else 'all eligible rows'}."
        ),
    }
