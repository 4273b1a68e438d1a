"""What an attack is, and how it stops after any step and carries on from plain tensors and numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from cloneward.attacks.replay import Replay
from cloneward.attacks.trainer import CloneTrainer
from cloneward.data.images import Images
from cloneward.devices import CPU
from cloneward.errors import InputError
from cloneward.models.backbones import Embedder
from cloneward.models.scene_bank import SceneBank
from cloneward.models.zoo import DEFAULT_CLONE, build_network
from cloneward.settings import Method
from cloneward.targets.oracle import Oracle
from cloneward_runtime.shape import ImageShape

Knowledge = Literal["no-data", "similar-data", "few-images", "field-images"]
Presets = dict[str, Mapping[str, Any]]
A = TypeVar("A", bound="StagedAttack")
Work = Iterator[Mapping[str, float] | None]
"""An algorithm yields wherever it may be stopped, with its measures if it has new ones."""

_VALUES_A_REPORT = 4_000_000
"""Pixel values sent between two reports: about a second of work with a small clone."""


@dataclass(frozen=True)
class Attacker:
    """The attacker holds all that an attack may use besides the oracle."""

    rng: torch.Generator
    clone: str = DEFAULT_CLONE
    images: Images | None = None
    """The thief's pool, known images or field images, by its `knowledge`; in the oracle's shape."""
    device: torch.device = CPU
    embedder: Embedder | None = None
    """Frozen public backbones, if the clone is to be a head on them."""
    robust: bool = False
    """Whether such a head discards the answers that do not fit it."""
    scenes: SceneBank = field(default=SceneBank(0))
    """Thieves who take the same numbers from it share the work on them."""
    may_steer: Callable[[], bool] = lambda: True
    """False while the audit saves the time of steering scenes, since the thief has little but decoys."""

    def new_clone(self, oracle: Oracle) -> nn.Module:
        return build_network(self.clone, oracle.shape, oracle.classes, self.rng).to(self.device)

    @property
    def own_images(self) -> Images:
        if self.images:
            return self.images
        raise InputError("This attack needs images of its own. Give --pool, or data with a training split.")


@dataclass(frozen=True)
class Step:
    """A step says where an attack stands. The last step's clone is its result."""

    clone: nn.Module
    """From images in 0..1 to logits. The harness scores a copy, so its mode does not matter."""
    done: float
    """The fraction of the work behind it, for the time estimate."""
    measures: Mapping[str, float] = field(default_factory=dict)
    """The method's own figures for this round, kept in the result's trace."""


class Attack(Method):
    """An attack is frozen settings and one loop.

    `start` builds a dataclass that holds everything the loop changes. Whenever `run` yields, that
    dataclass, the attacker's generator and the oracle's count can be saved; given them back, `run`
    carries on exactly as it would have. So a loop keeps nothing in local variables across a yield.
    """

    knowledge: ClassVar[Knowledge] = "no-data"
    needs_probabilities: ClassVar[bool] = False
    aimed_at: ClassVar[str | None] = None
    """The defense whose method this attack knows, if any."""
    runs_once: ClassVar[bool] = False
    """Whether an audit that adds it unasked gives it only the first answer mode and treatment."""
    replay_size: ClassVar[int] = 0
    """The most answers that it keeps with their images."""

    @abstractmethod
    def start(self, oracle: Oracle, attacker: Attacker) -> Any:
        """The state before the first query. It sends none."""

    @abstractmethod
    def run(self, state: Any, oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        """Spend the budget, and yield after each round: at least once."""

    def takes_backbones(self, named: bool) -> bool:
        """Whether its clone is a head on an audit's backbones, which the user may have `named`."""
        return False

    def usable_images(self, known: Images) -> Images:
        """What a `few-images` attack uses of the real images that it may have."""
        return known

    def memory_needed(self, shape: ImageShape, classes: int, budget: int) -> int:
        """About how many bytes of queries and answers a run holds at most."""
        return Replay.bytes_needed(shape, classes, min(budget, self.replay_size))


class StagedRun(ABC, Generic[A]):
    """A staged run is one attack's state and algorithm. It tracks the stages, and reports the progress.

    A checkpoint keeps the attributes. A resumed run goes through `algorithm` from the top, and `steps`
    skips what was done. So whatever changes the state belongs in a `steps` loop or under `once`, and a
    yield belongs at the end of a loop's body. A loop that only spends the budget needs neither.
    """

    student: CloneTrainer
    shares: Mapping[str, float] = {}
    """Each stage's share of the work, or of its round's. Without stages, the queries measure the work."""

    def __init_subclass__(cls, of: "type[StagedAttack] | None" = None) -> None:
        super().__init_subclass__()
        if of is not None:
            of.run_class = cls

    def __init__(self, attack: A, oracle: Oracle, attacker: Attacker) -> None:
        self.attack, self.oracle, self.attacker = attack, oracle, attacker
        self.rng, self.device = attacker.rng, attacker.device
        self._taken = self._reported = 0
        self.set_up()

    @property
    def state_names(self) -> list[str]:
        return [name for name in vars(self) if name not in ("attack", "oracle", "attacker", "rng", "device")]

    @abstractmethod
    def set_up(self) -> None:
        """Make the attributes, as they are before the first query."""

    @abstractmethod
    def algorithm(self) -> Work: ...

    def reports(self) -> Iterator[Step]:
        """Run the algorithm, and yield at even intervals, whenever it has measures, and at its end."""
        self._reached, self._staged, self._round_share = 0, 0.0, 1.0
        reports = max(12, self.oracle.budget * self.oracle.shape.size // _VALUES_A_REPORT)
        for measures in self.algorithm():
            if due := self._reported < int(self.done * reports) < reports:
                self._reported = int(self.done * reports)
            if due or measures:
                yield Step(self.student.clone, self.done, measures or {})
        yield Step(self.student.clone, 1.0)

    @property
    def done(self) -> float:
        return min(1.0, self._staged) if self.shares else self.oracle.spent

    def once(self) -> bool:
        """Tell whether the run comes here for the first time, and not on its way back to a checkpoint."""
        self._reached += 1
        first = self._reached > self._taken
        self._taken = max(self._taken, self._reached)
        return first

    def steps(self, stage: str, count: int) -> Iterator[int]:
        """Yield what is left of `range(count)`."""
        for step in range(count):
            self._staged += self.shares[stage] * self._round_share / count
            if self.once():
                yield step

    def batches(self, stage: str, total: int, largest: int) -> Iterator[Tensor]:
        """Yield what is left of the rows of `even_parts(total, largest)`."""
        parts = even_parts(total, largest)
        return (parts[step] for step in self.steps(stage, len(parts)))

    def rounds(self, count: int, weights: Sequence[float] = ()) -> Iterator[int]:
        """Yield `range(count)`, and divide the rest of the work among these rounds, evenly or by weight."""
        left = 1 - self._staged
        for index in range(count):
            self._round_share = left * weights[index] / sum(weights) if weights else left / count
            yield index


class StagedAttack(Attack):
    """A staged attack holds only settings. The `StagedRun` that is declared `of` it does the work."""

    run_class: ClassVar[type[StagedRun[Any]]]

    def start(self, oracle: Oracle, attacker: Attacker) -> Any:
        return self.run_class(self, oracle, attacker)

    def run(self, state: StagedRun[Any], oracle: Oracle, attacker: Attacker) -> Iterator[Step]:
        return state.reports()


def published(**settings: object) -> Presets:
    """Return the presets of an attack whose paper used these settings."""
    return {"paper": settings}


def even_parts(total: int, largest: int) -> list[Tensor]:
    """Split `range(total)` into as few, and as even, parts as hold at most `largest` each."""
    count = -(-total // largest)
    return [torch.arange(total * index // count, total * (index + 1) // count) for index in range(count)]


def snapshot(state: Any) -> Any:
    """Return an attack's state as tensors and numbers, which must be saved before the attack goes on.

    It follows dataclasses, lists, and anything with a `state_dict` or `state_names`.
    """
    if isinstance(state, torch.Generator):
        return state.get_state()
    if hasattr(state, "state_dict"):
        return state.state_dict()
    if (names := _state_names(state)) is not None:
        return {name: snapshot(getattr(state, name)) for name in names}
    return [snapshot(item) for item in state] if isinstance(state, list) else state


def restore(state: Any, saved: Any, device: torch.device = CPU) -> Any:
    """Load a snapshot into a freshly started state. Tensors go where the fresh ones are, or to `device`."""
    if isinstance(state, torch.Generator):
        state.set_state(saved)
    elif hasattr(state, "load_state_dict"):
        state.load_state_dict(saved)
    elif (names := _state_names(state)) is not None:
        for name in names:
            setattr(state, name, restore(getattr(state, name), saved[name], device))
    elif isinstance(state, list):
        fresh = state + [None] * (len(saved) - len(state))
        return [restore(item, kept, device) for item, kept in zip(fresh, saved, strict=False)]
    elif isinstance(saved, Tensor):
        return saved.to(state.device if isinstance(state, Tensor) else device)
    else:
        return saved
    return state


def _state_names(state: Any) -> Sequence[str] | None:
    return [own.name for own in fields(state)] if is_dataclass(state) else getattr(state, "state_names", None)
