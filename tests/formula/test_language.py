"""The formula language, against formulaic and pandas, and under abuse."""

import contextlib

import formulaic
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PANEL, close, people, same_terms

import counterpoise as cp

TABLE = (
    cp.simulate(500, times=4, seed=1)
    .with_columns(g=pl.Series(np.random.default_rng(0).choice(["u", "v", "w"], 2000)), site=pl.col("id") % 30)
    .with_columns(before=pl.col("a").shift(fill_value=0).over("id"))
)
SMALL = TABLE.head(160)
PREDICTORS = [
    "l",
    "age",
    "sex",
    "g",
    "before",
    "I(l ** 2)",
    "np.log(age)",
    "poly(l, 2)",
    "bs(age, df=4)",
    "center(age)",
    "I(l > 0)",
]
SHAPES = ["C(t)", "t", "bs(t, df=3)", "I(t > 1)"]


def by_statsmodels(formula):
    y, x = formulaic.model_matrix(formula, TABLE.to_pandas())
    basis = np.linalg.svd(x / np.maximum(np.linalg.norm(x, axis=0), 1e-9), full_matrices=False)
    rank = int((basis.S > 1e-9).sum())
    return x, rank, sm.GLM(np.asarray(y), basis.U[:, :rank], sm.families.Binomial()).fit(tol=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_agree_with_statsmodels(seed):
    random = np.random.default_rng(seed)

    def term():
        factors = [
            *random.choice(SHAPES, random.integers(2)),
            *random.choice(PREDICTORS, random.integers(1, 3), replace=False),
        ]
        return str(random.choice([":", " * "])).join(random.permutation(factors))

    formula = (
        "a ~ "
        + " + ".join(term() for _ in range(random.integers(1, 4)))
        + random.choice(["", "", " - 1", " + C(site)"])
    )
    model, (x, rank, expected) = cp.fit(formula, TABLE, **PANEL), by_statsmodels(formula)
    assert model.table["term"].to_list() == list(x.columns)
    assert model.rank == rank == len(x.columns) - len(model.aliased)
    close(model.predict(), expected.fittedvalues, 1e-5, 1e-6)
    close(model.loglik, expected.llf, 1e-7)
    if model.table["estimate"].null_count() == len(model.aliased):
        close(
            x.to_numpy(float) @ model.table["estimate"].fill_null(0).to_numpy(),
            expected.predict(which="linear"),
            1e-4,
            1e-4,
        )


@pytest.mark.parametrize(
    "terms",
    [
        "0 + cr(age, df=4)",
        "scale(age) + poly(l, 3)",
        "g / l",
        "(l + age + g) ** 2",
        "l * sex - sex",
        "{l * 2}",
        "C(g, contr.treatment(base='v'))",
        "bs(age, knots=[45, 55], degree=2)",
        "C(site) * sex",
        "C(site):l",
    ],
)
def test_coefficients_agree_with_formulaic(terms):
    y, x = formulaic.model_matrix(f"a ~ {terms}", TABLE.to_pandas())
    expected, model = sm.GLM(y, x, sm.families.Binomial()).fit(tol=1e-13), cp.fit(f"a ~ {terms}", TABLE)
    same_terms(model, "estimate", dict(expected.params))
    same_terms(model, "std_error", dict(expected.bse), 1e-5)


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("lag(l, 2, fill=1)", pl.col("l").shift(2, fill_value=1)),
        ("lag(cum(a))", pl.col("a").cum_sum().shift(fill_value=0)),
        ("cum(l > 0)", (pl.col("l") > 0).cum_sum()),
        ("baseline(exp(l))", pl.col("l").exp().first()),
        ("first()", pl.col("t") == pl.col("t").min()),
        ("I(g == 'u' & l > 0 | sex == 1)", (pl.col("g") == "u") & (pl.col("l") > 0) | (pl.col("sex") == 1)),
        ("I(g in ['u', 'w'])", pl.col("g") != "v"),
    ],
)
def test_helpers_agree_with_polars(term, column):
    ragged = TABLE.filter(
        pl.col("t") >= pl.col("id") % 2, pl.col("t") <= 3 - (pl.col("id") % 3 == 0)
    ).with_columns(made=column.over("id"))
    close(
        cp.fit(f"a ~ {term}", ragged.reverse(), **PANEL).table["estimate"],
        cp.fit("a ~ made", ragged).table["estimate"],
    )


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').mkdir('{}')",
        "I(open('{}', 'w'))",
        "I(x.__class__())",
        "I([x for x in 'a'])",
        "I(lambda: 1)",
        "np.save('{}', x)",
    ],
)
def test_nothing_else_runs(code, tmp_path):
    with pytest.raises(cp.FormulaError):
        cp.fit(f"a ~ {code.format(tmp_path / 'made')}", people(50))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "terms",
    [
        "(" + " + ".join(f"x{i}" for i in range(40)) + ")**10",
        "(" * 500 + "x" + ")" * 500,
        "x + " * 20_000 + "x",
        "I(" + "x + " * 9000 + "x)",
        "C(x)",
        "poly(x, 1000)",
        "I(" + "-" * 9000 + "x)",
    ],
    ids=range(7),
)
def test_limits_are_refused(terms):
    with pytest.raises(cp.FormulaError):
        cp.fit(f"a ~ {terms}", people(4000))


ATOMS = st.sampled_from(
    ["l", "t", "g", "a", "sex", "id", "`age`", "0", "1", "2.5", "'u'", "first()", "1e308"]
)
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds(
            "{}({}{})".format,
            st.sampled_from(
                [
                    "I",
                    "C",
                    "log",
                    "lag",
                    "cum",
                    "baseline",
                    "scale",
                    "center",
                    "poly",
                    "bs",
                    "cr",
                    "dropout",
                    "exp",
                    "",
                ]
            ),
            inner,
            st.sampled_from(["", "", "", ", 3", ", df=3", ", fill='u'", ", 'u'"]),
        )
        | st.builds(
            "{} {} {}".format, inner, st.sampled_from(["+", "-", "*", ":", "/", "**", "==", ">", "&"]), inner
        )
    ),
    max_leaves=5,
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    EXPRESSIONS | st.text("al~+*:()`'{},=.1 \\\n#", max_size=12),
    st.sampled_from(["terms", "response", "at_risk", "outcome"]),
)
@pytest.mark.filterwarnings("ignore::counterpoise.CounterpoiseWarning")
def test_only_our_errors_come_out(text, place):
    with contextlib.suppress(cp.CounterpoiseError):
        formula = {"terms": f"a ~ {text}", "response": f"{text} ~ l"}.get(place, "a ~ l")
        model = cp.fit(formula, SMALL, **PANEL, at_risk=text if place == "at_risk" else None)
        assert "model" in repr(
            cp.msm(f"y ~ {text}", cp.weigh(model, stabilize=False)) if place == "outcome" else model
        )
        assert "Diagnosis" in repr(cp.diagnose(cp.weigh(model)))
