"""From what the user chose to the complete config of a run. `train`, `plan` and `--print-config` all come here.

`resolve` lists the stages. Each one returns changes with their reasons, and `Draft.apply` makes them. A stage derives
only what nobody has set. To derive a new value, add a `Change` to the stage that knows what it follows from.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from memdet.config.draft import Change, Resolved
from memdet.config.registered import require_arguments, require_storable
from memdet.config.selection import Selection
from memdet.config.settings import Settings
from memdet.data.prepare import PreparedData
from memdet.distributed.comm import ALONE, Communicator
from memdet.jobs import flips
from memdet.jobs.resolve import for_detectron2, from_backbone, from_data, from_run, from_user, from_weights
from memdet.jobs.resolve.reading import DataReader, Purpose
from memdet.jobs.resolve.start import starting_point
from memdet.runs.folder import named_folder

__all__ = ["resolve"]


def resolve(
    selection: Selection,
    purpose: Purpose = "inspect",
    *,
    resume: bool = False,
    comm: Communicator = ALONE,
    claim_folder: Callable[[Settings, str], Path] | None = None,
    data: PreparedData | None = None,
) -> Resolved:
    """Return the frozen config. Every rank calls this, and only the main rank reads the files of weights and runs.

    `claim_folder` takes the settings and the config's name, and returns the folder to train in. `data` stands in for
    the config's dataset, if the caller has read it already.
    """
    given = selection.changes()
    reader = DataReader(purpose, comm)
    start = starting_point(selection, given, resume, reader)
    draft = start.draft

    # 1. The user's flags and overrides.
    own_batch, own_steps = draft.get(from_user.BATCH), draft.get("train.max_iter")
    from_user.apply_given(draft, given, is_record=start.record is not None)
    settings = draft.check()
    if not draft.is_detectron2:
        require_arguments(draft.config.model)
        if purpose == "train":
            require_storable(draft.config.model)
    draft.apply(from_backbone.weights_and_statistics(draft))

    # 2. The run's folder, and the run in it that is resumed.
    folder = None
    if claim_folder:
        folder = claim_folder(settings, draft.name)
        draft.apply([Change("train.output_dir", str(folder.resolve()), "This is the run's folder.")])
    elif resume:
        folder = comm.on_main(lambda: named_folder(settings.output_dir, draft.name))
    resumed = None
    if resume and folder:
        known = None if selection.names_a_config else start.record  # which is then this very run's
        resumed = comm.on_main(lambda: from_run.run_to_resume(folder, known, draft, purpose))

    # 3. The defaults that follow from the flags, and the model that the starting weights are for.
    if not resumed:  # which keeps the blocks frozen that it began with
        draft.apply(from_user.thawed_blocks(draft, settings))
    draft.apply(from_user.rate_and_length_for_batch(draft, own_batch, announce=not resumed))
    draft.apply(comm.on_main(lambda: from_weights.changes(draft, resumed)))
    draft.apply(from_backbone.thawed_blocks(draft))

    # 4. What a stored run has settled: the one that is resumed, or the one whose weights are scored.
    if resumed:
        draft.apply(from_run.to_resume(draft, resumed, own_batch, own_steps))
    elif purpose == "evaluate":
        draft.apply(comm.on_main(lambda: from_run.to_score(draft)))
    from_run.close_keys(draft, resumed, purpose)

    # 5. The data. A detectron2 config has its own keys for what follows from it.
    data = data or reader.for_draft(draft)
    tiling, most_objects, epoch_length = None, None, None
    if draft.is_detectron2:
        draft.apply(for_detectron2.changes(draft, data))
        draft.apply(for_detectron2.length(draft, data, purpose))
    elif data:
        draft.apply(from_data.dataset_keys(data))
        draft.apply(flips.changes(draft, data))
        draft.apply(from_data.tile_size(draft, data))
        tiling, most_objects = from_data.tiling_and_density(draft, data)
        epoch_length = from_data.epoch_length(data, tiling)
        draft.apply(from_data.classes_and_masks(draft, data))
        draft.apply(from_data.length(draft, epoch_length, tiling))
        draft.apply(from_data.model_arguments(draft, from_data.profile(data, tiling, most_objects)))

    return replace(
        draft.freeze(),
        data=data,
        tiling=tiling,
        most_objects=most_objects,
        epoch_length=epoch_length,
        folder=folder,
        resumed=resumed.record if resumed else None,
    )
