"""Clone each person once for each strategy, and censor a clone when it deviates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from counterpoise.data.copies import CopyCohort, as_copies
from counterpoise.data.partition import Partition
from counterpoise.entry import expect, public, recorded
from counterpoise.errors import OptionError, code, count
from counterpoise.formula.expression import column
from counterpoise.formula.learn import Categories
from counterpoise.formula.sample import Sample
from counterpoise.models.response import Response
from counterpoise.models.roles import Role
from counterpoise.notes import Note
from counterpoise.protocol.copies import Clones, Copies, ledger_of_copies
from counterpoise.protocol.copy_questions import check_conditions
from counterpoise.protocol.decisions import check_decisions
from counterpoise.protocol.ledger import TREATMENT
from counterpoise.protocol.rules import Rule, ShiftedOdds, rule_of
from counterpoise.protocol.strategies import Given
from counterpoise.result import Array
from counterpoise.weighting.copied import CopiedFactor, denominators_of, scheme_on, where_prescribed
from counterpoise.weighting.copied_weights import CopiedWeights
from counterpoise.weighting.factors import Shifted
from counterpoise.weighting.scheme import Scheme
from counterpoise.weighting.weights import Weights, scheme_of

_MOST_STRATEGIES = 200


@recorded
@public
def clone(
    weights: Weights, strategies: Mapping[str, Given | Rule] | Sequence[Given | Rule] = ("always", "never")
) -> CopiedWeights:
    """Weights for comparing treatment strategies, by cloning, censoring and weighting.

    Each person counts under every strategy for as long as they keep to it. No model is refitted.

    Parameters
    ----------
    weights : Weights
        From `weigh`, times any from `weigh_censoring`. Their numerators are replaced.
    strategies : dict or list
        Each is ``"always"``, ``"never"``, ``"natural"``, an arm, a sequence with an arm for each time, or a
        rule from `treat_when`, `start_when` or `shift_odds`. A dict names them. The last is the reference.

    Returns
    -------
    CopiedWeights
        For any estimator. Formulas may use the category `strategy`.

    Examples
    --------
    >>> import counterpoise as cp
    >>> visits = cp.simulate(2000, outcome="event", seed=1)
    >>> weights = cp.weigh(cp.fit("a ~ C(t) * l + lag(a) + age * sex", visits, id="id", time="t"))
    >>> cloned = cp.clone(weights, {"early": cp.start_when("l > 0", grace=1), "never": "never"})
    >>> cp.effect(cloned, "event").table["term"].to_list()
    ['early', 'never', 'difference']
    """
    scheme = scheme_of(weights)
    denominators_of(scheme, "cp.clone")
    expect(strategies, (Mapping, list, tuple), "a dict or a list of strategies")
    given = list(strategies.values() if isinstance(strategies, Mapping) else strategies)
    if not 0 < len(given) <= _MOST_STRATEGIES:
        raise OptionError(f"Give from 1 to {_MOST_STRATEGIES} strategies.")
    rules = [rule_of(scheme.protocol, own) for own in given]
    names = (
        [str(name) for name in strategies]
        if isinstance(strategies, Mapping)
        else [rule.name for rule in rules]
    )
    if len(set(names)) < len(names):
        raise OptionError("Give each strategy only once, or name them in a dict.")
    return CopiedWeights(cloned(scheme, dict(zip(names, rules, strict=True))))


def cloned(scheme: Scheme, strategies: Mapping[str, Rule]) -> Scheme:
    """The weights of clones under rules that are settled."""
    protocol, names, rules = scheme.protocol, tuple(strategies), tuple(strategies.values())
    treatments, losses = denominators_of(scheme, "cp.clone")
    conditions = tuple(dict.fromkeys(condition for rule in rules for condition in rule.conditions))
    check_conditions(protocol, conditions)
    if any(type(rule) not in (Rule, ShiftedOdds) for rule in rules):
        counted = Sample(protocol.sample.context).within(protocol.ledger.analysed)
        check_decisions(protocol, counted, {protocol.main.response: Role.TREATMENT})
    first = protocol.first_time if protocol.late_entrants and not protocol.one_decision else None
    copier = Clones(
        protocol.cohort.times,
        {"strategy": (names[-1], *names[:-1])},
        ("strategy",),
        protocol.ledger,
        rules,
        first,
    )
    ledger = ledger_of_copies(protocol.ledger, Response(column("strategy"), names, Categories(names), None))
    copies = Copies(
        CopyCohort(protocol.cohort, copier), ledger, names, tuple(range(len(names))), 0, conditions
    )
    terms = [CopiedFactor(factor, TREATMENT, where_prescribed) for factor in treatments]
    for arm, rule in enumerate(rules):
        if isinstance(rule, ShiftedOdds):
            terms += [
                CopiedFactor(Shifted(own.fitted, multiplier=rule.factor), TREATMENT, partial(_under, arm))
                for own in treatments
            ]
    remarks = [
        Note(f"`{name}` is {code(rule.name)}.", "strategy")
        for name, rule in strategies.items()
        if name != rule.name
    ]
    if first is not None:
        text = (
            f"Late entrants ({protocol.late_entrants:,}) inform the weight models, but are not cloned, "
            "since they missed the first decisions."
        )
        remarks.append(Note(text, "follow-up"))
    method = (
        f"Weights of clones under {count(len(names), 'strategy', 'strategies')} for "
        f"`{protocol.main.response.text}`"
    )
    return scheme_on(scheme, copies, [*terms, *losses], method, remarks)


def _under(arm: int, part: Partition) -> Array:
    return np.asarray(as_copies(part).arms == arm)
