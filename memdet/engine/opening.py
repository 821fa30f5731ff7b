"""From the user's selection to a job."""

from dataclasses import replace

from memdet.config.selection import Resolved, Selection, resolve
from memdet.data.prepare import prepare_data
from memdet.engine.fitting import pick_preset
from memdet.engine.job import Job
from memdet.engine.preset_job import PresetJob


def resolve_selection(selection: Selection) -> Resolved:
    """Resolve the selection, picking a preset for data that came without one."""
    changes = selection.changes()
    if selection.preset or selection.config_file or "dataloader.dataset.source" not in changes:
        return resolve(selection)
    preset, reason = pick_preset(str(changes.get("train.gpu", "auto")), str(changes.get("train.device", "auto")))
    resolved = resolve(replace(selection, preset=preset))
    return replace(resolved, notes=[f"No --preset was given, so this is {preset}: {reason}.", *resolved.notes])


def open_job(resolved: Resolved) -> Job:
    """Read and check the data, and return the job, ready to train."""
    options = {str(key): value for key, value in resolved.config.dataloader.dataset.items()}
    source = options.pop("source")
    if source is None:
        note = "No --data was given, so this run uses the built-in generated scenes."
        source, resolved = "demo", replace(resolved, notes=[*resolved.notes, note])
    return PresetJob(resolved, prepare_data(source, **options, progress=True))
