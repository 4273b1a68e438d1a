"""Finding a model's scaling, size and crop together, one at a time while the others are held."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from cloneward.data.images import Images
from cloneward.data.resize import resize_images
from cloneward.devices import one_thread
from cloneward.errors import InputError
from cloneward.loading.detect.candidates import CandidateSpace
from cloneward.loading.detect.class_order import hints_at_order
from cloneward.loading.detect.normalisations import BLUE_FIRST
from cloneward.loading.detect.racing import FIRST_ROUND, Entrant, Race, winner
from cloneward.loading.detect.size_and_crop import Framing
from cloneward.loading.detect.trials import Choice, beats_guessing, choice_of, detect, rival_of
from cloneward.progress import Progress
from cloneward.targets.preprocessing import Preprocessing
from cloneward.targets.wrapped import WrappedTarget

TASK = "Detecting the preprocessing"
_KEPT_SIDE = 640
_CONFIRMING = 48
"""The fewest images that a winner answers, and enough to show classes in another order."""
_SCREENING = 24


@dataclass(frozen=True)
class SearchResult:
    choice: Choice
    framing: Framing
    scalings: dict[str, WrappedTarget]
    """Those that were tried with this framing."""
    rival: Framing | None = None
    """Another framing that fits as well and answers differently."""


class Search:
    def __init__(self, space: CandidateSpace, images: Images, typical: Images, progress: Progress) -> None:
        """`images` are labelled and not resized yet. `typical` are the split that gives own statistics."""
        assert images.labels is not None
        self._space, self._labels, self._typical = space, images.labels, typical
        self._images = Images(images.lazy.remembering(_KEPT_SIDE), images.labels) if images.lazy else images
        self._resized: dict[Framing, Images] = {}
        self._scalings: dict[Framing, SearchResult] = {}
        self._entrants: dict[tuple[Framing, Preprocessing], Entrant] = {}
        self._progress = _rising(partial(progress, TASK))

    def run(self) -> SearchResult:
        space = self._space
        found = self._scaling(space.first)
        if len(space.framings) > 1:
            found = self._reframed(found) if found.choice.fits else self._rescued(found)
        if space.races(found.framing):
            found = self._confirmed(found)
        self._progress(1)
        return found

    @cached_property
    def _race(self) -> Race:
        return Race(self._space.forms[0].backend, self._labels, lambda done: self._progress(0.95 * done))

    def _images_for(self, framing: Framing) -> Images:
        if framing not in self._resized:
            self._resized[framing] = resize_images(self._images, framing.resizing)
        return self._resized[framing]

    def _entrant(self, name: str, framing: Framing, like: WrappedTarget) -> Entrant:
        """The same one each time, so that no image is asked about twice."""
        target = self._space.target(framing, like.preprocessing, like.output_spec)
        entrant = self._entrants.setdefault((framing, target.preprocessing), Entrant(name, target))
        entrant.images = self._images_for(framing)
        return entrant

    def _scaling(self, framing: Framing) -> SearchResult:
        if framing not in self._scalings:
            self._scalings[framing] = self._choose_scaling(framing)
        return self._scalings[framing]

    def _choose_scaling(self, framing: Framing) -> SearchResult:
        space, images = self._space, self._images_for(framing)
        if not space.races(framing):
            candidates = space.candidates(framing, _sampled(self._typical, framing))
            candidates = candidates or {"0..1": space.plain(framing)}
            with one_thread():
                choice = detect(candidates, images.loaded(), lambda _, done: self._progress(0.6 * done))
            return SearchResult(choice, framing, candidates)
        candidates = space.candidates(framing, images) or {"0..1": space.plain(framing)}
        entrants = [self._entrant(name, framing, target) for name, target in candidates.items()]
        # If the quick race ends badly, the right candidate may have been unlucky in its first few images.
        for first in (FIRST_ROUND, _CONFIRMING):
            finalists = (
                self._finalists(entrants) if first == FIRST_ROUND else self._race.finalists(entrants, first)
            )
            best = winner(finalists)
            choice = choice_of(best, finalists)
            if self._has_skill(best):  # which asks it about more images
                return SearchResult(replace(choice, answers=best.answers), framing, candidates)
        (fallback,) = self._race.extend(finalists[:1], len(self._labels))
        return SearchResult(
            Choice(fallback.name, fallback.target, fallback.answers, fits=False), framing, candidates
        )

    def _finalists(self, entrants: list[Entrant]) -> list[Entrant]:
        """Blue first is rare, so it is tried with the best scaling alone, unless that leaves a doubt."""
        twins = {
            entrant.name.replace(BLUE_FIRST, ""): entrant
            for entrant in entrants
            if BLUE_FIRST in entrant.name
        }
        usual = [entrant for entrant in entrants if entrant not in twins.values()]
        if twins and usual:
            finalists = self._race.finalists(usual)
            best = winner(finalists)
            if best.name in twins and winner(self._race.finalists([best, twins[best.name]])) is best:
                return self._race.extend(finalists, max(len(entrant.kept) for entrant in finalists))
        return self._race.finalists(entrants)

    def _has_skill(self, entrant: Entrant) -> bool:
        for count in (_SCREENING, len(self._labels)):
            self._race.extend([entrant], max(count, len(entrant.kept)))
            if beats_guessing(entrant, self._labels[: len(entrant.right)]):
                return True
        # Where one class is most of the data, a weak model shows its skill in its loss alone.
        gains = -(self._labels.bincount() / len(self._labels))[self._labels].log() - entrant.losses
        return bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)

    def _reframed(self, found: SearchResult) -> SearchResult:
        """The size first, and then the crop at that size."""
        sizes = self._space.sizes
        found = self._best([replace(found, framing=size[0]) for size in sizes], found)
        crops = next(size for size in sizes if found.framing in size)
        # A small model is cheap to ask, so each crop gets the scaling that suits it.
        outcomes = [replace(found, framing=f) if f.for_photos else self._scaling(f) for f in crops]
        return self._best(outcomes, found)

    def _best(self, outcomes: list[SearchResult], so_far: SearchResult) -> SearchResult:
        """The best of several framings, with its scaling chosen anew if it was chosen for another."""
        if len(outcomes) == 1:
            return so_far
        entrants = {self._entrant(o.choice.name, o.framing, o.choice.target): o for o in outcomes}
        finalists, first = self._race.finalists(list(entrants)), next(iter(entrants))
        best = winner(finalists)
        rival = rival_of(best, finalists)
        # Images that were prepared for the model are left as they are, unless that costs accuracy.
        guarded = best is not first and not self._space.races(outcomes[0].framing)
        if (
            guarded
            and first in self._race.extend([first, best], len(self._labels))
            and not first.loses_to(best)
        ):
            best, rival = first, rival_of(first, [best])
        found = self._scaling(entrants[best].framing)
        framing = next((result.framing for entrant, result in entrants.items() if entrant is rival), None)
        if found.framing == so_far.framing:  # an earlier doubt ends once something has done better
            framing = framing or so_far.rival
        return replace(found, rival=framing) if found.choice.fits else so_far

    def _rescued(self, found: SearchResult) -> SearchResult:
        """No scaling fits the first framing, so the commonest ones are screened with each of the others."""
        usual = [item for item in found.scalings.items() if not item[1].preprocessing.bgr][:4]
        # Large inputs are slow, so only the first size is screened with every crop.
        first, *others = self._space.sizes
        framings = [*first[1:], *(f for size in others for f in size[: 1 if size[0].for_photos else None])]
        entrants = {self._entrant(name, f, target): f for f in framings for name, target in usual}
        with suppress(InputError):  # the model takes none of them
            left = self._race.extend(list(entrants), _SCREENING)
            framing = entrants[max(left, key=lambda entrant: (int(entrant.right.sum()), -entrant.loss))]
            again = self._scaling(framing)
            if again.choice.fits:
                return self._reframed(again)
        return found

    def _confirmed(self, found: SearchResult) -> SearchResult:
        """A winner that keeps mistaking a class answers every image, in case classes are out of order."""
        entrant = self._entrant(found.choice.name, found.framing, found.choice.target)
        self._race.extend([entrant], max(_CONFIRMING, len(entrant.kept)))
        if hints_at_order(self._labels[: len(entrant.answers)], entrant.answers.argmax(1)):
            self._race.extend([entrant], len(self._labels))
        return replace(found, choice=replace(found.choice, answers=entrant.answers))


def _sampled(images: Images, framing: Framing) -> Images:
    """An even sample of about four million values."""
    stride = max(1, len(images) * framing.shape.size // 2**22)
    return resize_images(images[::stride], framing.resizing)


def _rising(report: Callable[[float], None]) -> Callable[[float], None]:
    """Each stage counts from 0, and a bar must not fall back."""
    most = 0.0

    def rise(done: float) -> None:
        nonlocal most
        most = max(most, done)
        report(most)

    return rise
