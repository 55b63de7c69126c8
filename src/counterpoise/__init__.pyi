from .data.stores import Local
from .diagnostics.balance import Balance, balance
from .diagnostics.calibration import Calibration, calibration
from .diagnostics.findings import Findings, diagnose
from .diagnostics.overlap import Overlap, overlap
from .diagnostics.positivity import Positivity, positivity
from .effects.contrasts import contrast
from .effects.curves import RiskCurves
from .effects.e_value import e_value
from .effects.effect import effect
from .effects.flow import Flow, flow
from .effects.joint import joint_test
from .effects.kaplan_meier import kaplan_meier
from .effects.means import Effect
from .effects.msm import Msm, msm
from .effects.pooling import pool
from .effects.risk_curves import risk_curves
from .effects.sensitivity import Sensitivity, sensitivity
from .errors import (
    CounterpoiseError,
    CounterpoiseWarning,
    DataError,
    DesignError,
    FitError,
    FormulaError,
    OptionError,
)
from .explain.hypotheses import common_slope_test
from .explain.intercepts import intercepts
from .explain.odds import odds_ratios
from .explain.odds_result import OddsRatios
from .explain.recenter import recenter
from .models.fit import fit
from .models.given import from_coefficients
from .models.model import Model
from .protocol.rules import Rule, shift_odds, start_when, treat_when
from .reading.files import DataFile
from .records.imputation import impute
from .records.periods import periods
from .records.wide import from_wide
from .reporting.report import Report, report
from .result import Table
from .selection.compare import Comparison, compare
from .selection.search import Search, search
from .simulation import simulate
from .weighting.clone import clone
from .weighting.copied_weights import CopiedWeights
from .weighting.given import from_values
from .weighting.matching import match
from .weighting.strata import subclassify, trim
from .weighting.trials import trials
from .weighting.truncation import truncate
from .weighting.weigh import weigh, weigh_censoring
from .weighting.weights import Weights

__version__: str
__all__ = [
    "Balance",
    "Calibration",
    "Comparison",
    "CopiedWeights",
    "CounterpoiseError",
    "CounterpoiseWarning",
    "DataError",
    "DataFile",
    "DesignError",
    "Effect",
    "Findings",
    "FitError",
    "Flow",
    "FormulaError",
    "Local",
    "Model",
    "Msm",
    "OddsRatios",
    "OptionError",
    "Overlap",
    "Positivity",
    "Report",
    "RiskCurves",
    "Rule",
    "Search",
    "Sensitivity",
    "Table",
    "Weights",
    "balance",
    "calibration",
    "clone",
    "common_slope_test",
    "compare",
    "contrast",
    "diagnose",
    "e_value",
    "effect",
    "fit",
    "flow",
    "from_coefficients",
    "from_values",
    "from_wide",
    "impute",
    "intercepts",
    "joint_test",
    "kaplan_meier",
    "match",
    "msm",
    "odds_ratios",
    "overlap",
    "periods",
    "pool",
    "positivity",
    "recenter",
    "report",
    "risk_curves",
    "search",
    "sensitivity",
    "shift_odds",
    "simulate",
    "start_when",
    "subclassify",
    "treat_when",
    "trials",
    "trim",
    "truncate",
    "weigh",
    "weigh_censoring",
]
