"""A run as its report shows it: what was logged, where the time went, and its findings."""

from collections import defaultdict
from pathlib import Path

from capcritic.common.errors import StorageError
from capcritic.learner.training.run_log import RunLog
from capcritic.reward_server.rewards.registry import canonical
from capcritic.services.report.findings import REWARD_OF, read_findings
from capcritic.services.report.layout import Points
from capcritic.services.train.run_folder import RunFolder

STAGES = ("xe", "rl")


class History:
    def __init__(self, path: Path, name: str) -> None:
        run = RunFolder(path)
        if run.recipe is None:
            raise StorageError(f"{path} {'is not a run: it has no run.json' if path.exists() else 'does not exist'}.")
        self.name, self.record, self.recipe = name, run.record, run.recipe
        self.findings = read_findings(run)
        self._logged = {stage: RunLog(path).records(stage) for stage in STAGES}

    def trained_on(self, measure: str) -> bool:
        return self.recipe.rl.steps > 0 and REWARD_OF.get(measure, measure) in map(
            canonical, self.recipe.rl.trained_rewards
        )

    def rewards_without_findings(self, split: str) -> list[str]:
        """The trained rewards for which the run has a mean on this split, and no interval."""
        assert self.findings and self.record.results
        shown = {canonical(REWARD_OF.get(title, title)) for title in self.findings.splits[split].metrics}
        last = [*self.record.results.values()][-1][split]
        return [name for name in self.recipe.rl.rewards if name in last and canonical(name) not in shown]

    def names(self, stage: str) -> list[str]:
        return [*dict.fromkeys(name for line in self._logged[stage] for name in line)]

    def curve(self, stage: str, name: str) -> Points:
        points = [(line["step"], line[name]) for line in self._logged[stage] if name in line]
        if stage == "rl" and points and name.startswith("val_") and self.record.results:
            before = [*self.record.results.values()][-2]["val"]
            at_start = before.get(name.removeprefix("val_"))
            return points if at_start is None else [(0, at_start), *points]
        return points

    @property
    def seconds(self) -> dict[str, float]:
        """Of the work that counted. What was lost to a crash, and starting up, are not in it."""
        spent: dict[str, float] = defaultdict(float)
        spent["Image features"] = self.record.seconds.get("features", 0)
        for stage, lines in self._logged.items():
            step = 0
            for line in lines:
                if "step_seconds" in line:  # A mean over the steps since the line before.
                    steps, step, wait = line["step"] - step, line["step"], line.get("reward_wait", 0)
                    spent[f"{stage.upper()} steps"] += steps * (line["step_seconds"] - wait)
                    spent["Waiting for rewards"] += steps * wait
                spent["Validation"] += line.get("validation_seconds", 0)
        spent["Final predictions"] = self.record.seconds.get("predictions", 0)
        return {activity: seconds for activity, seconds in sorted(spent.items(), key=lambda each: -each[1]) if seconds}
