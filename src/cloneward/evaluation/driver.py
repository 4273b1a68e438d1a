"""Until experiments/runner.py uses `Audit` of audit.py."""

from typing import Any

from cloneward.evaluation.audit import Audit
from cloneward.evaluation.audit import run_audits as run_audits


class PlannedAudit(Audit):
    def __init__(self, plan: Any, folder: Any, fits: Any, plan_runs: Any, settings: Any) -> None:
        super().__init__(plan, folder, fits, plan_runs)
        plan.recorded = settings
