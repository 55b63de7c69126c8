"""Run the whole battery of studies with a known effect, and print a summary in Markdown.

`python validation/battery.py` exits with 1 if a case fails. With `--pin` it first rewrites the list of
refusals in tests/battery/refused.txt. Any other words choose the cases whose names hold them all.
"""

import sys
from collections import Counter
from pathlib import Path

# This file would otherwise hide the package of the same name.
sys.path.remove(str(Path(__file__).resolve().parent))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from battery.analysis import ESTIMATORS
from battery.cases import Verdict, full_cross, judge, pin


def judge_or_record_crash(case):
    try:
        return judge(case)
    except Exception as error:
        return Verdict(case, wrong=[f"crashed: {error!r}"])


def print_row(name, verdicts):
    refused = sum(verdict.refusal is not None for verdict in verdicts)
    wrong = sum(bool(verdict.wrong) for verdict in verdicts)
    unpinned = sum(bool(verdict.failures) and not verdict.wrong for verdict in verdicts)
    worst = max((verdict.z for verdict in verdicts), default=0)
    print(f"| {name} | {len(verdicts) - refused} | {refused} | {wrong} | {unpinned} | {worst:.1f} |")


def main(arguments):
    words = [word for word in arguments if word != "--pin"]
    if words and "--pin" in arguments:
        sys.exit("--pin needs every case, so it takes no other words.")
    verdicts = [judge_or_record_crash(case) for case in full_cross() if all(w in str(case) for w in words)]
    if "--pin" in arguments:
        pin([verdict.case for verdict in verdicts if verdict.refusal])

    print("| Estimator | Run | Refused | Wrong | Not as pinned | Worst z |\n|---|--:|--:|--:|--:|--:|")
    for name in ESTIMATORS:
        print_row(name, [verdict for verdict in verdicts if verdict.case.estimator == name])
    print_row("all", verdicts)
    agreed = sum(len(verdict.agreed) for verdict in verdicts)
    declined = Counter(name for verdict in verdicts for name in verdict.declined)
    reasons = "".join(f"; {name} {n}" for name, n in declined.most_common())
    print(f"\nRewritten analyses: {agreed} agreed, and {declined.total()} were refused{reasons}.\n")
    failed = [verdict for verdict in verdicts if verdict.failures]
    for verdict in failed:
        print(f"- `{verdict.case}` {'; '.join(verdict.failures)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
