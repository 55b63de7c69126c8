"""Read the response of a treatment or censoring model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from counterpoise.data.cohort import Cohort
from counterpoise.data.partition import Partition
from counterpoise.errors import EXAMPLE, DataError, OptionError, count, listing, suggest
from counterpoise.formula.evaluate import Context, Scope, meaning_of
from counterpoise.formula.expression import Node
from counterpoise.formula.learn import Categories
from counterpoise.formula.sample import Sample
from counterpoise.reading.labels import Meaning, meanings_in
from counterpoise.reading.values import Labels, Values, check_spellings, label_number, show, spells_number
from counterpoise.result import Array

MAX_ARMS = 20


@dataclass(frozen=True, eq=False)
class Response:
    """A response and its arms. A continuous one has none."""

    node: Node
    arms: tuple[str, ...] = ("0", "1")
    categories: Categories | None = None  # for more than two arms
    focal: int | None = 1  # the arm that the ATT is about
    only_on: Sample | None = None  # for a loss: the rows that can have it. It counts as 0 on any other
    meaning: Meaning = field(default_factory=lambda: Meaning(""))  # its value labels

    @property
    def coding(self) -> list[str]:
        """A note on which of two labels counts as 1."""
        if self.categories or self.arms in ((), ("0", "1")):
            return []
        return [
            f"In the models, `{self.node.text}` counts as 1 where it is {self.arms[1]}, and as 0 where it is "
            f"{self.arms[0]}."
        ]

    @property
    def is_loss(self) -> bool:
        """Whether the response can only be a loss to follow-up."""
        return self.node.op in ("dropout", "missing")

    @property
    def needs(self) -> list[Node]:
        """The variables that must be known on a row at risk."""
        if self.node.op == "missing":
            return []
        return [atom for own in (self.node.args if self.is_loss else [self.node]) for atom in own.atoms]

    def values(self, sample: Sample, part: Partition) -> Array:
        """The response on a sample's rows: the arm's position, or the dose."""
        values = self.everywhere(sample.scope(part))
        if self.only_on is not None:
            values = np.where(self.only_on.uses(part), values, 0)
        return values[sample.rows(part).index]

    def set_to(self, arms: Array) -> dict[Node, Values]:
        """What formulas should see in place of the response, given each row's arm or dose."""
        return {self.node: arms if self.categories is None else self.categories.decode(arms.astype(int))}

    def everywhere(self, scope: Scope) -> Array:
        """The response on every row, with NaN where it is missing."""
        if self.categories is None:
            return scope.number(self.node)
        codes = self.categories.codes(scope.value(self.node))
        return np.where(codes < 0, np.nan, codes)


def binary_response(cohort: Cohort, node: Node, treated: Any) -> tuple[Response, Context]:
    """Settle which value of a two-valued column is the treatment. Formulas then see it as 0 and 1."""
    if Response(node).is_loss:
        if treated is not None:
            raise OptionError(f"treated= does not apply to {node.op}(). Leave it out.")
        return Response(node), Context()

    def distinct(part: Partition) -> set[str]:
        values = Scope(part, Context()).value(node)
        if isinstance(values, Labels):
            return {values.levels[code] for code in np.flatnonzero(values.counts())}
        ones, zeros = np.count_nonzero(values == 1), np.count_nonzero(values == 0)
        if ones + zeros == len(values):
            return {label for label, n in (("0", zeros), ("1", ones)) if n}
        return set(map(show, np.unique(values[np.isfinite(values)])[:1000]))

    meaning = meaning_of(node, meanings_in(cohort.store.levels))
    labels = sorted(cohort.total(distinct), key=lambda label: (label_number(label) or 0, label))
    numbers = [label_number(label) for label in labels]
    if treated is None and set(numbers) <= {0, 1}:
        spelt = {label: number or 0.0 for label, number in zip(labels, numbers, strict=True)}
        is_text = node.op == "column" and node.options[0] in cohort.store.levels
        return Response(node, meaning=meaning), Context(codings={node.options[0]: spelt} if is_text else {})
    if len(labels) > 2 and not set(numbers) <= {0, 1}:
        check_spellings(
            node.text, [label for label, number in zip(labels, numbers, strict=True) if number not in (0, 1)]
        )
        odd = [label for label, number in zip(labels, numbers, strict=True) if number not in (0, 1)]
        n, example = cohort.find(lambda part: _equals(Scope(part, Context()), node, odd[-1]))
        raise DataError(
            f"`{node.text}` should have two values, but has {listing(labels, 10)}; {odd[-1]} is on "
            f"{count(n, 'row')}{EXAMPLE}. "
            'Recode it, or use family="multinomial" or family="gaussian".',
            example,
        )
    if treated is None:
        raise DataError(
            f"`{node.text}` has the values {listing(labels)}, not 0 and 1. Say which one is the treatment, "
            f"as in treated={labels[-1] if numbers[-1] is not None else repr(labels[-1])}."
        )
    wanted = show(treated)
    wanted = wanted if wanted in labels else show(meaning.code(wanted))
    # "Yes" is 1 only beside a 0. Among 1 and 2 it could be either.
    number = label_number(wanted) if spells_number(wanted) or set(numbers) <= {0, 1} else None
    coding = {
        label: float(label == wanted or (number is not None and label_number(label) == number))
        for label in labels
    }
    if not any(coding.values()):
        raise OptionError(f"treated={treated!r} is not a value of `{node.text}`. {suggest(wanted, labels)}")
    if node.op != "column":
        raise OptionError(
            f"treated= applies to a column, not to `{node.text}`. Write the response as a comparison."
        )
    arms = {code: label for label, code in coding.items()}
    return Response(node, (arms.get(0, "0"), arms[1]), meaning=meaning), Context(
        codings={node.options[0]: coding}
    )


def _equals(scope: Scope, node: Node, label: str) -> Array:
    values = scope.value(node)
    if isinstance(values, Labels):
        return np.asarray(values.codes == values.levels.index(label))
    return np.isclose(values, float(label), rtol=1e-11, atol=0)


def several_arms(node: Node, categories: Categories, treated: Any, cohort: Cohort) -> Response:
    """A multinomial response."""
    arms, meaning = categories.names, meaning_of(node, meanings_in(cohort.store.levels))
    treated = treated if treated in arms else meaning.code(treated)
    if not 2 < len(arms) <= MAX_ARMS:
        raise DataError(
            f'`{node.text}` has {count(len(arms), "value")}, and family="multinomial" takes 3 to {MAX_ARMS}. '
            'Use family="binomial" for two, or family="gaussian" for a dose.'
        )
    if treated is not None and show(treated) not in arms:
        raise OptionError(f"treated={treated!r} is not a value of `{node.text}`. {suggest(treated, arms)}")
    return Response(
        node, arms, categories, None if treated is None else arms.index(show(treated)), meaning=meaning
    )
