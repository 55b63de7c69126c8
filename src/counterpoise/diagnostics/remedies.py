"""The terms that put a candidate into a model. `diagnose` advises them, and `search` adds them."""

from __future__ import annotations

import numpy as np

from counterpoise.diagnostics.screen import Candidate
from counterpoise.errors import code, listing
from counterpoise.formula.expression import parse_expression, quote
from counterpoise.formula.terms import Term, term_source
from counterpoise.models.model_fit import ModelFit
from counterpoise.notes import setting

ROWS_PER_PARAMETER = 10
_LACK_OF_FIT = -np.log(0.01)


def terms_for(model: ModelFit, candidate: Candidate) -> list[Term]:
    """Any lower-order terms that the model lacks, and then the candidate in the simplest shape that fits."""
    design, time, term = model.fitted.design, quote(model.cohort.time or ""), candidate.term
    present = {atom for own in design.formula.terms if len(own) == 1 for atom in own[0].atoms}
    lower: list[Term] = [(factor,) for factor in term if len(term) > 1 and not set(factor.atoms) <= present]
    if candidate.shapes:
        _, beyond_trend, beyond_cubic = candidate.shapes
        if model.fitted.method != "smooth" and model.cohort.times.is_numeric:
            shapes = [time] if beyond_trend < _LACK_OF_FIT and design.active.sum() > 2 else []
            if beyond_cubic < _LACK_OF_FIT and design.active.sum() > 5:
                shapes.append(f"bs({time}, df=3)")
            held = set(map(frozenset, design.formula.terms))
            options = [(parse_expression(shape), *term[1:]) for shape in shapes]
            term = next((option for option in options if frozenset(option) not in held), term)
        own_intercepts = not design.predictors[0] and model.fitted.problem.space.shapes[0].is_free
        lower = [*([] if own_intercepts else [term[:1]]), *(t for t in lower if t != candidate.term[:1])]
    return [*(own for own in lower if own not in design.formula.terms), term]


def advice_for(model: ModelFit, candidate: Candidate, thin: bool) -> str:
    """What to add. Where times are `thin`, a free slope for each would make the weights erratic."""
    if model.fitted.learners:
        return "use a more flexible learner"
    *lower, simplest = (code(term_source(term)) for term in terms_for(model, candidate))
    free, beside = code(term_source(candidate.term)), f", with {listing(lower)}" if lower else ""
    if simplest != free and not thin and not lower:
        return f"add {free}, or the simpler {simplest} that cp.search prefers"
    if (
        simplest == free
        and candidate.shapes
        and thin
        and model.fitted.method == "ml"
        and model.family == "binomial"
    ):
        return f"add {free}{beside}, and {setting('fit', method='smooth')}"
    return f"add {simplest}{beside}"
