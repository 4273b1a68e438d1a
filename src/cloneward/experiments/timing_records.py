"""An experiment's `timing` table, as observations."""

from collections.abc import Iterator

from cloneward.defenses import DEFENSES
from cloneward.defenses.retraining.meco.defense import Meco
from cloneward.devices import choose_device, one_thread
from cloneward.errors import InputError
from cloneward.experiments.records import Observation
from cloneward.experiments.spec import TimingSpec
from cloneward.experiments.timing import Workload, time_answers, time_training
from cloneward.progress import Progress


def observe_timing(spec: TimingSpec, device: str, progress: Progress) -> Iterator[Observation]:
    """Always taken afresh, and in this process, so that nothing else of ours is running."""
    for classes in spec.classes:
        workload = Workload(spec.arch, classes, spec.batch, spec.batches, device=choose_device(device))
        with one_thread():
            if spec.measure == "answers":
                costs = time_answers(workload, spec.defense, progress)
            else:
                costs = time_training(workload, [_meco(choice) for choice in spec.defense], progress)
        stem = "answer" if spec.measure == "answers" else "training"
        for cost in costs:
            place = {"target": spec.arch, "classes": str(classes), "defense": cost.defense}
            yield Observation(place, f"{stem}_seconds", cost.seconds * spec.batches)
            yield Observation(place, f"{stem}_ratio", cost.ratio)
            if cost.memory is not None:
                yield Observation(place, "answer_memory", cost.memory)


def _meco(choice: str) -> Meco:
    defense = DEFENSES.create(choice)
    if not isinstance(defense, Meco):
        raise InputError(f"Training is timed for meco alone. Take {choice} out of `timing`.")
    return defense
