"""The whole test of a suspect: how the queries are shared out, and how the evidence is combined."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cloneward.defenses.hardened import Hardened
from cloneward.verification.controls import controlled
from cloneward.verification.forwarding import CLOSE_CALLS, forwards
from cloneward.verification.interview import Interview
from cloneward.verification.kept import KeptImages, releases_in
from cloneward.verification.probes import Keyed, Probes, ProbeSources, choose_probes, read_probes
from cloneward.verification.record import SMALLEST_P, KeyTest, is_strong
from cloneward.verification.releases import Release
from cloneward.verification.statistics import Replies, are_labels, in_model_order, key_tests, likeliest_order
from cloneward.verification.ties import QUERIES, TieTest

_NEW_VIEWS = CLOSE_CALLS + 8
_FEWEST_PROBES, _WORTH_CHOOSING, _TESTS_KEPT = 20, 1000, 10
_TOGETHER = 0.1
"""The share of the threshold for the mark and the tie-breaks together. Each alone has half of the rest."""


@dataclass(frozen=True)
class Case:
    """All that the owner brings."""

    releases: Sequence[Release]
    hardened: Hardened
    keyed: Keyed
    """These two are the first release's, which is the one in use if the kept evidence tells."""
    sources: ProbeSources
    has_data: bool
    """If not, the sources are kept images."""
    kept: KeptImages | None
    clients: Sequence[str]
    device: torch.device

    def opened(self) -> Iterator[tuple[int, Release, Hardened, Keyed]]:
        yield 0, self.releases[0], self.hardened, self.keyed
        for number, release in enumerate(self.releases[1:], 1):
            yield number, release, *release.open(self.device)


@dataclass(frozen=True)
class Examination:
    """The tests of a suspect's answers, the strongest first, and what else those answers show."""

    tests: list[KeyTest]
    tests_made: int
    ties: TieTest | None
    probes: dict[str, int]
    classes: Tensor
    labels_only: bool
    agreement: float
    forwards: bool | None


def examine(case: Case, interview: Interview) -> Examination:
    """Question a suspect about the mark of every release, and about any kept images."""
    kept, expected = case.kept, interview.expected_classes(case.hardened)
    keyed_releases = sum(release.is_keyed for release in case.releases)
    labels_only, for_ties, counts = not interview.suspect.gives_probabilities, 0, {}
    asked: list[tuple[Probes, Tensor]] = []
    if kept:
        asked.append(interview.ask(kept.new_views(case.keyed), min(_NEW_VIEWS, interview.left // 4), "views"))
        labels_only, counts["views"] = are_labels(asked[0][1]), len(asked[0][1])
        # A few labels say next to nothing of the mark, so then the tie-breaks come first.
        share = max(interview.left // 2, QUERIES * labels_only) if keyed_releases else interview.left
        for_ties = min(len(kept), share, interview.left)

    tests, made, count = list[KeyTest](), 0, interview.left - for_ties
    if not kept or (keyed_releases and count >= _FEWEST_PROBES):
        may_choose = _may_choose(case, count, labels_only)
        probes = choose_probes(case.keyed, case.sources, count, labels_only, interview.progress, may_choose)
        probes, answers = interview.ask(probes, count, "verify")
        if not (usable := interview.usable(probes["truth"], answers)).all():
            probes, answers = probes.take(usable), answers[usable]
        asked.append((probes, answers))
        counts |= {name: len(rows) for name, rows in probes.by_source()}
        tests, made = _test_releases(case, interview, probes, answers)
        tests = [test.sharing(1 / keyed_releases) for test in tests]

    ties, (probes, answers) = None, asked[0]
    if kept:
        seen = [(each["truth"], rows) for each, rows in asked[::-1]]
        ties = kept.test(interview.ask_about, for_ties, seen, expected)
        test = kept.controlled(ties, case.sources.own[: None if case.has_data else 0], case.device)
        tests, made, counts["kept"] = _combined(tests, test), made + 1, len(ties.bets)
        classes = likeliest_order(seen, expected)
        truth, theirs = map(torch.cat, zip(*seen[len(asked) - 1 :], strict=True))
        interview.usable(truth, theirs)
    else:
        own = probes.own_rows() if len(probes.own_rows()) else slice(None)
        classes = Replies.of(probes, answers, expected).matched
        truth, theirs = probes["truth"][own], answers[own]

    tests = [test for test in tests if test.client is None or is_strong(test.p_value)]
    tests.sort(key=lambda test: (test.p_value, -test.z))
    is_found = is_strong(tests[0].p_value)
    agreement = interview.judge(truth, theirs, classes, is_found, are_ties=kept is not None)
    relays = _forwards(case, probes, in_model_order(answers, classes), tests, ties) if is_found else None
    return Examination(tests, made, ties, counts, classes, are_labels(answers), agreement, relays)


def _may_choose(case: Case, count: int, labels_only: bool) -> bool:
    """Whether the probes are the most telling of more candidates."""
    if len(case.releases) > 1:  # the one that chose could have been made to suit an earlier one's mark
        return False
    is_gain = case.keyed.mark is not None and (labels_only or count < _WORTH_CHOOSING)
    return is_gain or not case.releases[0].is_drawn  # test 1 always does


def _test_releases(
    case: Case, interview: Interview, probes: Probes, answers: Tensor
) -> tuple[list[KeyTest], int]:
    """The tests that are worth a control, and how many were made."""
    shown, made = [], 0
    for number, release, hardened, keyed in case.opened():
        if not release.is_keyed:
            continue
        interview.progress("Testing the answers", number / len(case.releases))
        read = read_probes(keyed, probes.images, probes["source"]) if number else probes
        replies = Replies.of(read, answers, interview.expected_classes(hardened))
        tests = key_tests(keyed, read, replies, case.clients)
        telling = [test for test in tests if test.client is None or is_strong(test.p_value)][:_TESTS_KEPT]
        # Whoever names the suspect's classes has a choice among their orders, where the answers leave one.
        chosen = int((replies.matched != Replies.of(read, answers).matched).sum()) * release.is_drawn
        share = max(float(hardened.classes) ** -chosen, SMALLEST_P)
        for test in controlled(telling, keyed, read, replies.labels_only):
            # A client's name can be made up afterwards.
            binds = release.is_drawn and release.names(case.sources) and test.client is None
            shown.append(test.sharing(share).model_copy(update={"release": number, "binds_owner": binds}))
        made += len(tests)
    return shown, made


def _combined(marks: list[KeyTest], ties: KeyTest) -> list[KeyTest]:
    """Share the threshold between the two, and Fisher's combination of them, since they are independent."""
    if not marks:
        return [ties]
    mark = min(marks, key=lambda test: test.p_value)
    log = math.log(mark.p_value) + math.log(ties.p_value)
    together = KeyTest(of="together", z=(mark.z + ties.z) / math.sqrt(2), p_value=math.exp(log) * (1 - log))
    return [*(test.sharing((1 - _TOGETHER) / 2) for test in (*marks, ties)), together.sharing(_TOGETHER)]


def _forwards(
    case: Case, probes: Probes, answers: Tensor, tests: list[KeyTest], ties: TieTest | None
) -> bool | None:
    """Whether the suspect's answers are those of any release, which need not be the first."""
    client = next((test.client for test in tests if test.client and is_strong(test.p_value)), None)
    ours = case.hardened.classes, case.hardened.class_names
    verdicts = [
        forwards(hardened, probes, answers, client)
        for _, _, hardened, _ in case.opened()
        if (hardened.classes, hardened.class_names) == ours
    ]
    if case.kept and ties and not any(verdicts):
        served, given = releases_in(case.kept.kept), {str(release.commitment) for release in case.releases}
        if served[0] in ties.releases and served[0] not in given and given.intersection(served):
            return None  # it may pass requests on to a later release than any of these
    return any(verdicts) or verdicts[0]
