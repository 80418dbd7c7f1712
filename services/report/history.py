"""Reads a run's folder for its report: the logged metrics, the time that each activity took, and the findings."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from capcritic.common.errors import StorageError
from capcritic.learner.saved_model import find_model
from capcritic.learner.training.run_log import RunLog
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.services.report.findings import REWARD_BY_TITLE, read_findings
from capcritic.services.report.independence import shares_a_model
from capcritic.services.report.layout import Points
from capcritic.services.report.sample_history import ShownStep, build_sample_history
from capcritic.services.train.run_folder import RunFolder

STAGES = ("xe", "rl")


class RunHistory:
    """Everything that a report shows about one run, which may be unfinished."""

    def __init__(self, path: Path, name: str) -> None:
        run = RunFolder(path)
        if not path.exists():
            raise StorageError(f"{path} does not exist.")
        if run.recipe is None:
            raise StorageError(f"{path} is not a run: it has no run.json.")

        self.path = path
        self.name = name
        self.record = run.record
        self.recipe = run.recipe
        self.findings = read_findings(run)
        self._log_lines = {stage: RunLog(path).records(stage) for stage in STAGES}

    @cached_property
    def best_model(self) -> str:
        """The finished run's model that `capcritic caption` would use, or its last one if the models are gone."""
        assert self.record.results
        with suppress(StorageError):
            name = find_model(self.path).name
            if name in self.record.results:
                return name
        return list(self.record.results)[-1]

    @property
    def sample_history(self) -> list[ShownStep]:
        return build_sample_history(RunLog(self.path).samples_by_step())

    def trained_on(self, metric_title: str) -> bool:
        """Returns whether RL optimized the reward behind a metric of the report."""
        if self.recipe.rl.steps == 0:
            return False
        trained_rewards = {canonical_name(name) for name in self.recipe.rl.trained_rewards}
        return REWARD_BY_TITLE.get(metric_title, metric_title) in trained_rewards

    def shares_a_model_with(self, metric_title: str) -> bool:
        """Returns whether a metric of the report runs a model that the captioner or a trained reward runs too."""
        return shares_a_model(self.recipe, REWARD_BY_TITLE.get(metric_title, metric_title))

    def rewards_without_findings(self, split: str) -> list[str]:
        """Returns the trained rewards for which the run has a mean on this split, but no confidence interval."""
        assert self.findings and self.record.results
        metric_titles = self.findings.splits[split].metrics
        with_findings = {canonical_name(REWARD_BY_TITLE.get(title, title)) for title in metric_titles}
        final_scores = list(self.record.results.values())[-1][split]
        with_a_mean = [name for name in self.recipe.rl.rewards if name in final_scores]
        return [name for name in with_a_mean if canonical_name(name) not in with_findings]

    def metric_names(self, stage: str) -> list[str]:
        """Returns every key that a stage logged, in order of first appearance."""
        names: dict[str, None] = {}
        for line in self._log_lines[stage]:
            names.update(dict.fromkeys(line))
        return list(names)

    def curve(self, stage: str, name: str) -> Points:
        """Returns the step and value of each line that logged a metric.

        In a finished run, a validation curve of RL begins at step 0 with the score of the model that RL started from.
        """
        points = [(line["step"], line[name]) for line in self._log_lines[stage] if name in line]
        is_rl_validation = stage == "rl" and name.startswith("val_")
        if not (points and is_rl_validation and self.record.results):
            return points

        scores_before_rl = list(self.record.results.values())[-2]["val"]
        initial_score = scores_before_rl.get(name.removeprefix("val_"))
        if initial_score is None:
            return points
        return [(0, initial_score), *points]

    @property
    def seconds(self) -> dict[str, float]:
        """The seconds that each activity took, longest first. Start-up and work lost to a crash are not counted."""
        totals: dict[str, float] = defaultdict(float)
        totals["Image features"] = self.record.seconds.get("features", 0)
        for stage in STAGES:
            self._add_stage_seconds(stage, totals)
        totals["Final predictions"] = self.record.seconds.get("predictions", 0)

        longest_first = sorted(totals, key=lambda activity: -totals[activity])
        return {activity: totals[activity] for activity in longest_first if totals[activity]}

    def _add_stage_seconds(self, stage: str, totals: dict[str, float]) -> None:
        # The inline back end scores within the step itself. It never waits, although its rewards do take time.
        scores_inline = stage == "rl" and self.record.environment.get("rewards") == "inline"

        previous_step = 0
        for line in self._log_lines[stage]:
            if "step_seconds" in line:
                # The logged times are means over the steps since the previous line.
                steps = line["step"] - previous_step
                previous_step = line["step"]
                if scores_inline:
                    totals["RL steps, including rewards"] += steps * line["step_seconds"]
                else:
                    wait = line.get("reward_wait", 0)
                    totals[f"{stage.upper()} steps"] += steps * (line["step_seconds"] - wait)
                    totals["Waiting for rewards"] += steps * wait
            totals["Validation"] += line.get("validation_seconds", 0)
