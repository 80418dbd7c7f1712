"""`capcritic.train`, from its options to a finished run."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra, suggest
from capcritic.common.files import default_cache
from capcritic.embedder.devices import choose_device
from capcritic.embedder.pretrained import weights_digest
from capcritic.learner.policies.pretrained.families import is_chat_model
from capcritic.learner.saved_model import SavedModel, find_model
from capcritic.learner.training.team import Team
from capcritic.reward_server.rewards.default import announce
from capcritic.reward_server.rewards.language_check import require_readable
from capcritic.services.cluster.guarded_ray import Cluster
from capcritic.services.cluster.secret_files import use_secrets
from capcritic.services.cluster.supervisor import node_in_cluster
from capcritic.services.options import TrainOptions
from capcritic.services.recipes import Recipe, builtin_recipes
from capcritic.services.recipes.choice import (
    overrides_of,
    resolve_recipe,
    with_suited_chat,
    with_suited_rewards,
    with_suited_tokenizer,
    with_training_options,
)
from capcritic.services.recipes.fitting import TOKENIZER, fitted, with_room_for_the_model
from capcritic.services.report.judge import JUDGE, Judge
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.report.writing import ensure_report, lacks_a_judgment, lacks_findings
from capcritic.services.train.advice import advice_for_few_photos
from capcritic.services.train.backends import BackendPlan, backend_named
from capcritic.services.train.data import DataPaths, TrainingData, load_data, read_all
from capcritic.services.train.partly_captioned import rewards_without_references
from capcritic.services.train.pipeline import Pipeline
from capcritic.services.train.ray_needs import Learners, ray_for, shared_bytes_for
from capcritic.services.train.reward_plan import (
    check_rewards,
    plan_rewards,
    require_no_captions_needed,
    reward_model_digests,
    rewards_of,
    user_code_versions,
)
from capcritic.services.train.run import Run
from capcritic.services.train.run_folder import SAMPLE_FOLDER, RunFolder, open_run
from capcritic.services.train.run_references import keep_references
from capcritic.services.train.sample import write_sample
from capcritic.services.train.starting_point import earlier_model, new_model, pretrained_model, require_fitting_data


def train(options: TrainOptions) -> Run:
    use_secrets()
    with ExitStack() as held:
        held.enter_context(torch.random.fork_rng(devices=[]))  # Training seeds it at every step.
        cluster = options.cluster
        if options.ray and not cluster and options.ray.lower() != "local":
            cluster, _ = held.enter_context(node_in_cluster(options.ray, bool(options.learners)))
        return _train(options, options.cache or default_cache(), cluster)


def _train(options: TrainOptions, cache: Path, cluster: Cluster | None) -> Run:
    """Everything that can be wrong with the options is found before any long work starts."""
    files = (options.data, options.val, options.test, options.images, options.features, options.objects)
    paths = DataPaths(*files, options.reading)
    learners = Learners(options.learners, options.device.lower()) if options.learners else None
    # On a cluster, learners may have GPUs that this machine lacks.
    device = choose_device("cpu" if learners and cluster else options.device)
    backend, overrides = backend_named(options.backend), overrides_of(options)
    earlier = earlier_model(options.start) if options.start else None
    trained = earlier.card.recipe if earlier else None
    named, added = _recipe_named(options), options.more_rewards or ()
    is_chat = (lambda _: earlier.is_chat) if earlier else is_chat_model  # Its base may be gone, or have moved.
    asked = resolve_recipe(named, bool(options.data), overrides, trained, added, is_chat)
    paths.precomputed(asked.recipe.model)

    with open_run(options.out) as run:
        is_new = run.recipe is None
        if not is_new:
            paths = replace(paths, reading=paths.reading.at_version(run.record.reading_version))
        if paths.reading.version < 2:  # When such a run began, `--reward` added to cider whatever the data.
            asked = asked._replace(added=None)
        captions = paths.captions or write_sample(run.path / SAMPLE_FOLDER)
        examples = read_all(captions, paths, cache, may_be_bare=bool(earlier or asked.recipe.model.pretrained))
        asked = with_suited_chat(asked, examples)
        recipe = with_training_options(with_suited_rewards(asked, examples))
        if not is_new:
            recipe = run.resumed(asked._replace(recipe=recipe))
        if learners:
            learners.require_fitting(recipe, asked.left_open if is_new else ())
        plan = plan_rewards(options, backend, rewards_of(recipe, options), cluster, str(device), cache)
        judge = _judge_of(recipe, paths, str(device), cache) if lacks_a_judgment(run, recipe) else None
        others = OtherRewards(recipe, str(device)) if judge or lacks_findings(run) else None
        if examples[0].is_bare:
            require_no_captions_needed(recipe, plan, captions, with_xe=not earlier)
        if is_new:
            for default in recipe.rl.rewards.keys() - asked.recipe.rl.rewards.keys():
                announce(default)
        if is_new and TOKENIZER in asked.left_open:
            recipe = with_suited_tokenizer(recipe, examples)
        model = earlier or (pretrained_model(recipe, name) if (name := recipe.model.pretrained) else None)
        if is_new:
            judges = [*(others.rewards.values() if others else ()), *([judge.reward] if judge else ())]
            require_readable([*plan.rewards.values(), *judges], [one.captions for one in examples if one.captions])
        uses_uncaptioned = bool(rewards_without_references(plan.rewards, recipe.rl.rewards))
        data = load_data(examples, captions, paths, recipe, uses_uncaptioned)
        if is_new and data.is_captioned("train"):
            captioner = model.captioner if model else None
            recipe = fitted(recipe, asked.left_open, data, captioner, options.learners or 1, device)
        # After XE, a model writes captions as long as the references. Without it, only the model can tell.
        if is_new and model and not earlier and not recipe.xe.epochs and "decoding.max_length" in asked.left_open:
            recipe = with_room_for_the_model(recipe, asked.left_open, model.to(device), data, options.learners or 1)
        if is_new and not earlier and (advice := advice_for_few_photos(recipe, data, paths, options.out)):
            say(advice)
        if earlier:
            require_fitting_data(earlier, data)
        if not run.is_finished:
            check_rewards(plan, others, recipe, data)
        model = model or new_model(recipe, data)
        if recipe.decoding.max_length > (longest := model.captioner.longest_caption):
            raise SettingError(f"The model has room for {longest} tokens after its prompt. Lower decoding.max_length.")
        for source, size in model.card.precomputed.items():
            section = "encoder" if source == "image" else "objects"
            say(f"Using features of size {size}, so the recipe's {section} settings do not apply.")

        environment = {"device": str(device), "threads": str(torch.get_num_threads()), "rewards": backend}
        # Not an input, so that a run can go on once a fault in the user's code is mended.
        environment |= user_code_versions(plan)
        inputs = _inputs_of(recipe, data, model, plan, is_from_earlier=earlier is not None)
        if not (run.is_finished or learners):
            model.check(device)
        run.begin(recipe, asked, inputs, environment | {"learners": str(options.learners or 1)})
        if data.is_captioned("train"):
            keep_references(run.path, data.references("train"))

        if run.is_finished:
            say(f"{run.path} is finished, and is left as it is.")
        else:
            shared_bytes = shared_bytes_for(data, plan, sum(model.captioner.inputs.values()))
            with ray_for(plan, options.reward_actors, learners, shared_bytes) as plan:
                if learners:
                    _train_in_learners(options, learners, recipe, data, plan, cache)
                    run.reload()
                else:
                    Pipeline(run, recipe, data, model.to(device), cache).run(plan, is_from_earlier=earlier is not None)
        ensure_report(run, data, judge, others)
        return Run(run, recipe.decoding.beam, data.photos["val"], str(device))


def _recipe_named(options: TrainOptions) -> str | None:
    """A run that began without the default goes on without it."""
    if options.recipe or options.start or not (default := options.default_recipe):
        return options.recipe
    if default.lower() not in builtin_recipes():
        raise SettingError(f"--default-recipe takes a built-in recipe. {suggest(default, builtin_recipes())}")
    run = RunFolder(options.out)
    return default if run.recipe is None or run.record.built_in == default.lower() else None


def _judge_of(recipe: Recipe, paths: DataPaths, device: str, cache: Path) -> Judge | None:
    if paths.features:
        say("The run has features in place of photos, so the report has no judge.")
        return None
    return Judge(recipe.reward_tables.get(JUDGE, {}), device, cache)


def _inputs_of(
    recipe: Recipe, data: TrainingData, model: SavedModel, plan: BackendPlan, is_from_earlier: bool
) -> dict[str, str]:
    """Digests of all that a run must have again to go on."""
    inputs = {"data (captions, splits or photos)": data.digest()}
    for source, fingerprint in model.fingerprints.items():
        inputs["image encoder" if source == "image" else "object detector"] = fingerprint
    inputs |= reward_model_digests(plan)
    if is_from_earlier or recipe.model.pretrained:
        inputs["--from model" if is_from_earlier else "pretrained model"] = weights_digest(model.captioner)
    return inputs


def _train_in_learners(
    options: TrainOptions, learners: Learners, recipe: Recipe, data: TrainingData, plan: BackendPlan, cache: Path
) -> None:
    with needs_extra("train"):
        from capcritic.services.cluster.learners import run_learners

    def work(team: Team, device: torch.device) -> None:
        model = SavedModel.load(find_model(options.start)) if options.start else new_model(recipe, data)
        team.each(lambda: model.check(device))
        Pipeline(RunFolder(options.out), recipe, data, model.to(device), cache, team).run(plan, bool(options.start))

    run_learners(work, learners.placement, options.out, None if plan.cluster else torch.get_num_threads())
