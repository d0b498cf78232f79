from dataclasses import dataclass
from typing import Any

from lesion.families.atlas import Atlas
from lesion.store.folder import RunFolder


@dataclass
class Results:
    folder: RunFolder
    verdict: dict[str, Any]
    registration: dict[str, Any]
    versions: dict[str, str]
    atlas: Atlas
    followups: dict[str, dict[str, Any]]

    def judged(self, pass_name: str) -> dict[str, dict[str, Any]]:
        """Each family's result in one pass."""
        return {
            axis: each["passes"][pass_name]
            for axis, each in self.verdict["families"].items()
            if pass_name in each["passes"]
        }
