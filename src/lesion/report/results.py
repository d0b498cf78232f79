from dataclasses import dataclass
from typing import get_args

from lesion.families.atlas import Atlas
from lesion.records.followup import FollowUpResult
from lesion.records.registration import Registration
from lesion.records.verdict import FamilyResult, PassResult, Verdict, VerdictName
from lesion.store.folder import RunFolder


@dataclass
class Results:
    folder: RunFolder
    verdict: Verdict
    registration: Registration
    versions: dict[str, str]
    atlas: Atlas
    followups: dict[str, FollowUpResult]

    def judged(self, pass_name: str) -> dict[str, PassResult]:
        """Each family's result in one pass."""
        families = self.verdict.families
        return {name: each.passes[pass_name] for name, each in families.items() if pass_name in each.passes}


def strongest_first(verdict: Verdict) -> list[tuple[str, FamilyResult]]:
    return sorted(verdict.families.items(), key=lambda each: get_args(VerdictName).index(each[1].verdict))
