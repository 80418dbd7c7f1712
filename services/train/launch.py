"""Carries out `capcritic train`: resolves the recipe, checks everything, and then runs the stages.

Everything that can be wrong with the options is found before any long work starts.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from capcritic.common.console import say
from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.files import default_cache
from capcritic.embedder.devices import choose_device
from capcritic.embedder.pretrained import weights_digest
from capcritic.learner.saved_model import SavedModel, find_model, read_card
from capcritic.learner.training.learner_group import LearnerGroup
from capcritic.learner.user_captioner import UserCaptioner, require_named_captioner
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward, needed_columns
from capcritic.reward_server.rewards.language_check import require_supported_language
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.sets.reading import with_kept_columns
from capcritic.services.cluster.guarded_ray import Cluster
from capcritic.services.cluster.secret_files import load_secrets_into_environment
from capcritic.services.cluster.supervisor import node_in_cluster
from capcritic.services.options import TrainOptions
from capcritic.services.recipes import Recipe
from capcritic.services.recipes.layers import Source, source_keys
from capcritic.services.report.judge import JUDGE_REWARD, RetrievalJudge
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.report.writing import ensure_report, lacks_findings, needs_judging
from capcritic.services.train.advice import advice_for_few_photos
from capcritic.services.train.backends import BackendPlan, parse_backend_name
from capcritic.services.train.captioner_start import check_user_captioner, instance_digest
from capcritic.services.train.data import DataPaths, TrainingData, load_data, read_all
from capcritic.services.train.dry_run import DryRun
from capcritic.services.train.partly_captioned import rewards_without_references
from capcritic.services.train.pipeline import Pipeline
from capcritic.services.train.ray_setup import Learners, object_store_bytes, start_ray_for_run
from capcritic.services.train.recipe_inputs import (
    RecipeResolver,
    captioner_in_model_option,
    captioner_in_settings,
    read_flags,
)
from capcritic.services.train.reward_plan import (
    check_rewards,
    columns_of_built_in_rewards,
    find_training_rewards,
    load_user_rewards,
    plan_rewards,
    require_no_captions_needed,
    reward_model_digests,
    user_code_versions,
)
from capcritic.services.train.run import Run
from capcritic.services.train.run_folder import JUDGE_SETTING, SAMPLE_FOLDER, RunFolder, keys_given_by_user, open_run
from capcritic.services.train.run_references import write_run_references
from capcritic.services.train.sample import write_sample
from capcritic.services.train.starting_point import (
    earlier_model,
    new_model,
    pretrained_model,
    require_matching_features,
)
from capcritic.services.train.stored_code import require_named_by_user
from capcritic.services.train.trackers import check_tracker_names
from capcritic.services.train.tracking import tracking


@dataclass(frozen=True)
class _Command:
    """A command's options, in the form that the stages below use."""

    options: TrainOptions
    paths: DataPaths
    cache: Path
    device: torch.device
    backend: str
    learners: Learners | None
    earlier: SavedModel | None
    """The model that `--from` names."""
    user_captioner: UserCaptioner | None
    """The user's own captioner class, if the run trains one."""
    resolver: RecipeResolver
    trackers: list[str]


@dataclass(frozen=True)
class _Captions:
    """The data's captions, with the recipe and the rewards as far as those captions decide them."""

    path: Path
    paths: DataPaths
    """The command's paths, with the reading rules that a resumed run began with."""
    examples: list[Example]
    recipe: Recipe
    rewards: Mapping[str, Reward]
    is_new_run: bool


@dataclass(frozen=True)
class _Inputs:
    """The final recipe, the checked photos, and the model to start from, which is None if a new one is trained."""

    recipe: Recipe
    data: TrainingData
    model: SavedModel | None


@dataclass(frozen=True)
class _Scoring:
    """All that scores captions: the rewards to train on, and the report's measures that are still to be taken."""

    plan: BackendPlan
    judge: RetrievalJudge | None
    report_rewards: OtherRewards | None


def train(options: TrainOptions) -> Run:
    """Starts the run in `options.out` or resumes it, and returns it when it is finished."""
    assert options.out is not None, "the options require it for all but a dry run"
    load_secrets_into_environment()

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))  # Training seeds the generator at every step.
        cluster = options.cluster
        if not cluster and options.ray and _names_a_cluster(options):
            cluster, _ = stack.enter_context(node_in_cluster(options.ray, bool(options.learners)))

        command = _read_command(options, is_on_cluster=bool(cluster))
        run = stack.enter_context(open_run(options.out))

        # Resolve the recipe. The rewards are checked halfway, so that a wrong one fails before any photo is read.
        captions = _read_captions(command, run, sample_folder=run.path / SAMPLE_FOLDER)
        scoring = _plan_scoring(command, run, captions, cluster)
        inputs = _load_inputs(command, captions)

        model = _check_everything(command, run, captions, inputs, scoring)
        _record_start(command, run, inputs, model, scoring.plan)

        _run_stages(command, run, inputs, model, scoring.plan)
        ensure_report(run, inputs.data, scoring.judge, scoring.report_rewards)
        return Run(run, inputs.recipe.decoding.beam, inputs.data.photos["val"], command.device, command.user_captioner)


def dry_run(options: TrainOptions) -> DryRun:
    """Resolves the recipe as `train` would. It writes to no run folder, joins no cluster and trains nothing."""
    load_secrets_into_environment()
    with torch.random.fork_rng(devices=[]), TemporaryDirectory() as scratch:
        command = _read_command(options, is_on_cluster=_names_a_cluster(options))
        run = RunFolder(options.out or Path(scratch))
        captions = _read_captions(command, run, sample_folder=Path(scratch) / SAMPLE_FOLDER)

        for reward in captions.rewards.values():
            calls.require_installed(reward)
        if not captions.is_new_run:
            return DryRun(captions.recipe, _resumed_sources(command, captions.recipe), captions.rewards)

        recipe = _load_inputs(command, captions).recipe
        return DryRun(recipe, command.resolver.resolution.sources, captions.rewards)


def _names_a_cluster(options: TrainOptions) -> bool:
    return bool(options.ray) and str(options.ray).lower() != "local"


def _resumed_sources(command: _Command, recipe: Recipe) -> dict[str, Source]:
    sources = dict.fromkeys(source_keys(recipe.model_dump()), Source.RESUMED_RUN)
    judge_source = command.resolver.resolution.sources[JUDGE_SETTING]
    if JUDGE_SETTING in keys_given_by_user(command.resolver.resolution, command.resolver.built_in):
        sources[JUDGE_SETTING] = judge_source
    return sources


def _read_command(options: TrainOptions, is_on_cluster: bool) -> _Command:
    """Checks the options, loads any `--from` model, and resolves the recipe as far as is possible without the data."""
    paths = DataPaths(
        captions=options.data,
        val=options.val,
        test=options.test,
        images=options.images,
        features=options.features,
        objects=options.objects,
        reading=options.reading,
    )
    learners = Learners(options.learners, options.device.lower()) if options.learners else None
    # On a cluster, learners may have GPUs that this machine lacks.
    device = choose_device("cpu" if learners and is_on_cluster else options.device)
    backend = parse_backend_name(options.backend)

    user_captioner = captioner_in_model_option(options)
    flags = read_flags(options, user_captioner)
    # A recipe's `model.kind` does not apply to a `--from` model, but it may name the class that such a model needs.
    if not options.start or read_card(find_model(options.start)).model.is_user_captioner:
        user_captioner = user_captioner or captioner_in_settings(options, flags)

    earlier = earlier_model(options.start, user_captioner) if options.start else None
    resolver = RecipeResolver(options, flags, earlier, user_captioner)
    recipe = resolver.resolution.recipe
    paths.precomputed_feature_paths(recipe.model)  # This raises if the features do not suit the model.

    if not recipe.model.is_user_captioner:
        user_captioner = None  # The model's layer has overridden a class in the recipe's `[defaults]`.
    if user_captioner and not recipe.xe.epochs and not earlier and user_captioner.instance is None:
        raise SettingError(
            f"A new {user_captioner.name} has random weights, so it cannot skip XE. "
            "Start from an earlier run with --from, or in Python, pass a trained instance as model=."
        )

    return _Command(
        options=options,
        paths=paths,
        cache=options.cache or default_cache(),
        device=device,
        backend=backend,
        learners=learners,
        earlier=earlier,
        user_captioner=user_captioner,
        resolver=resolver,
        trackers=check_tracker_names(options.log_to),
    )


def _read_captions(command: _Command, run: RunFolder, sample_folder: Path) -> _Captions:
    """Reads the captions, resolves the recipe again with what they show, and imports the rewards."""
    resolver = command.resolver
    is_new_run = not run.has_begun

    stored_recipe = run.recipe
    if stored_recipe and stored_recipe.model.is_user_captioner:
        require_named_captioner(stored_recipe.model, command.user_captioner, owner="The run in --out")

    paths = command.paths
    if not is_new_run:
        paths = replace(paths, reading=paths.reading.at_version(run.record.reading_version))
    path = paths.captions or write_sample(sample_folder)

    is_trained = bool(command.earlier or resolver.resolution.recipe.model.pretrained)
    # The user's rewards come first, since they say which of the data's columns to read.
    user_rewards = load_user_rewards(resolver.resolution.recipe, command.options, resolver.resolution.named_rewards)
    built_in_columns = columns_of_built_in_rewards(stored_recipe or resolver.resolution.recipe)
    columns = list(dict.fromkeys([*needed_columns(user_rewards.values()), *built_in_columns]))
    # A chat model answers its own prompt, whatever prompts the data may have.
    uses_model_prompt = PROMPT in columns and bool(resolver.resolution.recipe.model.prompt)
    if uses_model_prompt:
        columns.remove(PROMPT)
    paths = replace(paths, reading=with_kept_columns(paths.reading, columns, are_required=True))
    examples = read_all(path, paths, command.cache, allow_photos_alone=is_trained, reward_columns=built_in_columns)

    if is_new_run:
        resolver.add_captions(examples)
        recipe = resolver.resolution.recipe
    else:
        resolver.add_resumed_captions(examples, paths.reading.version)
        recipe = run.resume_recipe(resolver.resolution, resolver.built_in)
        if command.user_captioner:
            require_named_captioner(recipe.model, command.user_captioner, owner="The run in --out")

    if command.learners:
        command.learners.require_large_enough_batches(recipe, resolver.resolution.open_keys if is_new_run else ())

    require_named_by_user(recipe, resolver.resolution.named_rewards, is_resumed=not is_new_run)
    rewards = find_training_rewards(recipe, user_rewards)
    if uses_model_prompt:
        examples = [replace(example, columns={**example.columns, PROMPT: recipe.model.prompt}) for example in examples]
    return _Captions(path=path, paths=paths, examples=examples, recipe=recipe, rewards=rewards, is_new_run=is_new_run)


def _plan_scoring(command: _Command, run: RunFolder, captions: _Captions, cluster: Cluster | None) -> _Scoring:
    """Finds the models or the service that will score captions, and checks that they suit the data's captions."""
    recipe = captions.recipe
    device = str(command.device)
    plan = plan_rewards(command.options, command.backend, captions.rewards, cluster, device, command.cache)

    judge = None
    if needs_judging(run, recipe):
        if command.paths.features:
            say("The run has features in place of photos, so the report has no judge.")
        else:
            judge = RetrievalJudge(recipe.reward_tables.get(JUDGE_REWARD, {}), device, command.cache)
    report_rewards = OtherRewards(recipe, device) if judge or lacks_findings(run) else None

    if captions.examples[0].is_photo_only:
        require_no_captions_needed(recipe, plan, captions.path, with_xe=not command.earlier)

    if captions.is_new_run:
        all_rewards = list(plan.rewards.values())
        if report_rewards:
            all_rewards.extend(report_rewards.rewards.values())
        if judge:
            all_rewards.append(judge.reward)
        require_supported_language(all_rewards, [example.captions for example in captions.examples if example.captions])

    return _Scoring(plan, judge, report_rewards)


def _load_inputs(command: _Command, captions: _Captions) -> _Inputs:
    """Loads any pretrained model, checks and splits the photos, and resolves a new run's recipe for the last time."""
    recipe = captions.recipe
    model = command.earlier
    if model is None and recipe.model.pretrained:
        model = pretrained_model(recipe, recipe.model.pretrained)

    uses_uncaptioned = bool(rewards_without_references(captions.rewards, recipe.rl.rewards))
    data = load_data(captions.examples, captions.path, captions.paths, recipe, uses_uncaptioned)

    if captions.is_new_run:
        command.resolver.add_training_split(data, model, command.options.learners or 1, command.device)
        recipe = command.resolver.resolution.recipe
    return _Inputs(recipe, data, model)


def _check_everything(
    command: _Command, run: RunFolder, captions: _Captions, inputs: _Inputs, scoring: _Scoring
) -> SavedModel:
    """Checks that the model, the data and the rewards suit each other, and returns the model to train."""
    recipe = inputs.recipe
    if command.earlier:
        require_matching_features(command.earlier, inputs.data)
        check_user_captioner(command.earlier, inputs.data)
    elif captions.is_new_run and not command.user_captioner:
        advice = advice_for_few_photos(recipe, inputs.data, command.paths, run.path)
        if advice:
            say(advice)

    if not run.is_finished:
        check_rewards(scoring.plan, scoring.report_rewards, recipe, inputs.data)

    model = inputs.model or new_model(recipe, inputs.data, command.user_captioner)
    max_tokens = model.captioner.max_caption_tokens
    if recipe.decoding.max_length > max_tokens:
        raise SettingError(f"The model has room for {max_tokens} tokens after its prompt. Lower decoding.max_length.")

    for source, size in model.card.precomputed.items():
        section = "encoder" if source == "image" else "objects"
        say(f"Using features of size {size}, so the recipe's {section} settings do not apply.")
    return model


def _record_start(command: _Command, run: RunFolder, inputs: _Inputs, model: SavedModel, plan: BackendPlan) -> None:
    """Writes a new run's `run.json`, or checks that a resumed run has the inputs that it began with."""
    environment = {"device": str(command.device), "threads": str(torch.get_num_threads()), "rewards": command.backend}
    # The user's code is not among the digests, so that a run can go on once a fault in that code is fixed.
    environment.update(user_code_versions(plan))
    if command.user_captioner:
        environment[f"{command.user_captioner.name} at version"] = command.user_captioner.source_digest()
    environment["learners"] = str(command.options.learners or 1)
    digests = _input_digests(run, inputs, model, plan, is_from_earlier=command.earlier is not None)

    # This comes after the digests, since it moves the model to the device. Learners each check their own copy.
    if not (run.is_finished or command.learners):
        model.check(command.device)

    resolver = command.resolver
    if not run.has_begun:
        run.create_record(inputs.recipe, resolver.resolution, resolver.built_in, digests)
    run.begin(digests, environment)

    if inputs.data.is_captioned("train"):
        write_run_references(run.path, inputs.data.references("train"))


def _input_digests(
    run: RunFolder, inputs: _Inputs, model: SavedModel, plan: BackendPlan, is_from_earlier: bool
) -> dict[str, str]:
    """Returns a digest of each thing that must be the same when the run is resumed."""
    digests = {"data (captions, splits or photos)": inputs.data.digest()}
    for source, fingerprint in model.fingerprints.items():
        digests["image encoder" if source == "image" else "object detector"] = fingerprint
    digests.update(reward_model_digests(plan))

    if is_from_earlier or inputs.recipe.model.pretrained:
        name = "--from model" if is_from_earlier else "pretrained model"
        digests[name] = weights_digest(model.captioner) if run.hashes_whole_model else model.weights_digest()
    elif model.user_captioner and model.user_captioner.instance is not None:
        has_xe = inputs.recipe.xe.epochs > 0
        digests["the captioner instance (its vocabulary or weights)"] = instance_digest(model.captioner, has_xe)
    return digests


def _run_stages(command: _Command, run: RunFolder, inputs: _Inputs, model: SavedModel, plan: BackendPlan) -> None:
    """Runs the stages that are not yet finished, in this process or in Ray's learners."""
    if run.is_finished:
        say(f"{run.path} is finished, and is left as it is.")
        if command.trackers:
            say("Nothing is sent to a tracker, since --log-to sends a run's log only while the run trains.")
        return

    feature_size = sum(model.captioner.inputs.values())
    shared_bytes = object_store_bytes(inputs.data, plan, feature_size)
    actors = command.options.reward_actors
    with start_ray_for_run(plan, actors, command.learners, shared_bytes, command.user_captioner) as started_plan:
        if command.learners:
            _run_in_learners(command, command.learners, run.path, inputs, started_plan)
            run.reload()
        else:
            pipeline = Pipeline(run, inputs.recipe, inputs.data, model.to(command.device), command.cache)
            with tracking(command.trackers, command.options.callback, run) as observers:
                pipeline.run(started_plan, observers, starts_from_trained_model=command.earlier is not None)


def _run_in_learners(command: _Command, learners: Learners, out: Path, inputs: _Inputs, plan: BackendPlan) -> None:
    with needs_extra("train"):
        from capcritic.services.cluster.learners import run_learners

    # `train_learner` is pickled with what it refers to. Each learner loads its own model, so none must be among that.
    start = command.options.start
    cache = command.cache
    recipe = inputs.recipe
    data = inputs.data
    user_captioner = command.user_captioner
    trackers = command.trackers
    callback = command.options.callback

    def train_learner(team: LearnerGroup, device: torch.device) -> None:
        model = SavedModel.load(find_model(start), user_captioner) if start else new_model(recipe, data, user_captioner)
        team.all_gather(lambda: model.check(device))
        run = RunFolder(out)
        pipeline = Pipeline(run, recipe, data, model.to(device), cache, team)
        with tracking(trackers if team.rank == 0 else (), callback, run) as observers:
            pipeline.run(plan, observers, starts_from_trained_model=start is not None)

    threads = None if plan.cluster else torch.get_num_threads()
    run_learners(train_learner, learners.placement, out, threads)
