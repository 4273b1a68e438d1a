"""The whole test of a suspect: how the queries are shared out, and how the evidence is combined."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cloneward.data.images import Images
from cloneward.data.resize import ResizeSpec
from cloneward.decisions import balanced_accuracy, decide
from cloneward.defenses.hardened import Hardened
from cloneward.randomness import generator
from cloneward.verification import statistics
from cloneward.verification.commitment import Release
from cloneward.verification.interview import Interview
from cloneward.verification.probes import Keyed, Probes, ProbeSources, choose_probes, gaps_of, hardest
from cloneward.verification.record import SMALLEST_P, KeyTest, ReleaseRecord, TieReply, is_strong
from cloneward.verification.statistics import Replies, are_labels, expected_classes, in_model_order
from cloneward.verification.ties import NEW_VIEWS, QUERIES, KeptImages, TieTest, releases_in

_FEWEST_PROBES, _WORTH_CHOOSING, _TESTS_KEPT = 20, 1000, 10
_TOGETHER = 0.1
"""The share of the threshold for the mark and the tie-breaks together. Each alone has half of the rest."""
_FEWEST_HARD, _MOST_HARD, _SAME_CLASS, _SAME_GAP = 15, 100, 0.9, 0.05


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


def examine(case: Case, interview: Interview) -> dict[str, Any]:
    """Question a suspect about each release's mark and any kept images. Return `Verification`'s fields."""
    kept, expected = case.kept, expected_classes(case.hardened, interview.suspect)
    keyed_releases = sum(release.is_keyed for release in case.releases)
    labels_only, for_ties, counts = not interview.suspect.gives_probabilities, 0, {}
    asked: list[tuple[Probes, Tensor]] = []
    if kept:
        asked.append(interview.ask(kept.new_views(case.keyed), min(NEW_VIEWS, interview.left // 4), "views"))
        labels_only, counts["views"] = are_labels(asked[0][1]), len(asked[0][1])
        # A few labels say next to nothing of the mark, so then the tie-breaks come first.
        share = max(interview.left // 2, QUERIES * labels_only) if keyed_releases else interview.left
        for_ties = min(len(kept), share, interview.left)

    tests, made, count = list[KeyTest](), 0, interview.left - for_ties
    if not kept or (keyed_releases and count >= _FEWEST_PROBES):
        is_gain = case.keyed.mark is not None and (labels_only or count < _WORTH_CHOOSING)
        # Test 1 always chooses. Of several releases, one could have been made to suit an earlier one's mark.
        may_choose = len(case.releases) == 1 and (is_gain or not case.releases[0].record.pledge)
        probes = choose_probes(case.keyed, case.sources, count, labels_only, interview.progress, may_choose)
        probes, answers = interview.ask(probes, count, "verify")
        if not (usable := interview.usable(probes["truth"], answers)).all():
            probes, answers = probes.take(usable), answers[usable]
        asked.append((probes, answers))
        counts |= {name: len(rows) for name, rows in probes.by_source()}
        tests, made = _test_marks(case, interview, probes, answers)
        tests = [test.sharing(1 / keyed_releases) for test in tests]

    ties, (probes, answers) = None, asked[0]
    if kept:
        seen = [(each["truth"], rows) for each, rows in asked[::-1]]
        ties = kept.test(interview.ask_about, for_ties, seen, expected)
        test = kept.controlled(ties, case.sources.own[: None if case.has_data else 0], case.device)
        tests, made, counts["kept"] = _combined(tests, test), made + 1, len(ties.bets)
        classes = statistics.likeliest_order(seen, expected)
        truth, theirs = map(torch.cat, zip(*seen[len(asked) - 1 :], strict=True))
        interview.usable(truth, theirs)
    else:
        own, classes = probes.own_rows(), Replies.of(probes, answers, expected).matched
        truth, theirs = probes["truth"][own], answers[own]

    tests = [test for test in tests if test.client is None or is_strong(test.p_value)]
    tests.sort(key=lambda test: (test.p_value, -test.z))
    is_found = is_strong(tests[0].p_value)
    agreement = interview.judge(truth, theirs, classes, is_found, are_ties=kept is not None)
    client = next((test.client for test in tests if test.client), "")
    relays = _forwards(case, probes, in_model_order(answers, classes), client, ties) if is_found else None
    bets = ties.bets if ties else ()
    return _blame(case, tests, ties, relays) | {
        "p_value": tests[0].p_value,
        "forwards": relays,
        "tests": tests,
        "tests_made": made,
        "clients_tested": len(case.clients),
        "seal": kept.kept.seal if kept else None,
        "ties": [TieReply(sha256=bet.tie.sha256, served=bet.served, outcome=bet.outcome) for bet in bets],
        "probes": counts,
        "answers": "label" if are_labels(answers) else "probabilities",
        "classes": classes.tolist(),
        "agreement": agreement,
        "agreement_is_balanced": True,
    }


def _test_marks(case: Case, interview: Interview, probes: Probes, rows: Tensor) -> tuple[list[KeyTest], int]:
    """The tests that are worth a control, and how many were made."""
    shown, made = [], 0
    for number, release, hardened, keyed in case.opened():
        if not release.is_keyed:
            continue
        interview.progress("Testing the answers", number / len(case.releases))
        read = keyed.probes(probes.images, probes["source"]) if number else probes
        replies = Replies.of(read, rows, expected_classes(hardened, interview.suspect))
        tests = statistics.key_tests(keyed, read, replies, case.clients)
        telling = [test for test in tests if test.client is None or is_strong(test.p_value)][:_TESTS_KEPT]
        is_drawn = release.record.pledge is not None
        # Whoever names the suspect's classes has a choice among their orders, where the answers leave one.
        chosen = int((replies.matched != Replies.of(read, rows).matched).sum()) * is_drawn
        share = max(float(hardened.classes) ** -chosen, SMALLEST_P)
        for test in statistics.controlled(telling, keyed, read, replies.labels_only):
            # A client's name can be made up afterwards.
            binds = is_drawn and release.names(case.sources) and test.client is None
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


def _blame(case: Case, tests: list[KeyTest], ties: TieTest | None, relays: bool | None) -> dict[str, Any]:
    """The fields that say which accounts and releases the evidence points to."""
    strong = [test for test in tests if is_strong(test.p_value)]
    is_void = any(test.of == "tie-breaks" and test.is_void for test in tests)
    followed = ties if any(test.of in ("tie-breaks", "together") for test in strong) and not is_void else None
    copied = followed.releases if followed else []
    releases = []
    for number, release in enumerate(case.releases):
        is_copied = release.record.commitment in copied or any(test.release == number for test in strong)
        found = {"probes_committed": release.names(case.sources), "copied": is_copied}
        releases.append(release.record.model_copy(update=found))
    marked = (releases[test.release] for test in strong if test.release is not None)
    best = next(marked, max(releases, key=lambda release: release.copied))
    for served in releases_in(case.kept.kept) if case.kept else ():
        if all(release.commitment != served for release in releases):
            releases.append(ReleaseRecord(commitment=served, copied=served in copied))
    clients = [test.client for test in strong if test.client]
    # A reseller follows the sign of everyone's images, so those cannot tell which account is the reseller's.
    senders = followed.accounts if followed and relays is False else []
    return best.model_dump(include={"commitment", "probes_committed"}) | {
        "model": best.name,
        "releases": releases,
        "accounts": list(dict.fromkeys(senders + clients)),
        "client": next(iter(clients), None),
    }


def _forwards(case: Case, probes: Probes, answers: Tensor, client: str, ties: TieTest | None) -> bool | None:
    """Whether the suspect is a reseller of any release. None if its answers cannot tell.

    A clone carries the key too. But on new images that the owner's model finds hard, only a reseller sides
    with it every time, or gives its very scores.
    """
    verdicts: list[bool | None] = []
    for _, _, hardened, _ in case.opened():
        if (hardened.classes, hardened.class_names) != (case.hardened.classes, case.hardened.class_names):
            continue
        rows = hardest(hardened, probes["truth"], probes.readings.get("rejected"))[0][:_MOST_HARD]
        if len(rows) < _FEWEST_HARD:
            verdicts.append(None)
            continue
        whole = probes.images[rows].resized(ResizeSpec(hardened.shape))
        # The owner's server crops an image file that is passed on to it.
        for seen in (whole, whole.resized(hardened.resizing or ResizeSpec(hardened.shape))):
            verdicts.append(_is_echo(hardened, seen, answers[rows], client))
    if case.kept and ties and not any(verdicts):
        served, given = releases_in(case.kept.kept), {each.record.commitment for each in case.releases}
        if served[0] in ties.releases and served[0] not in given and given.intersection(served):
            return None  # it may pass requests on to a later release than any of these
    return any(verdicts) or verdicts[0]


def _is_echo(hardened: Hardened, images: Images, answers: Tensor, client: str) -> bool | None:
    rng, threshold = generator("forwarding"), hardened.threshold
    parts = [hardened.answer_clients(batch, [client] * len(batch), rng) for batch in images.batches()]
    served = torch.cat([part.probabilities for part in parts])
    truth = torch.cat([part.probabilities if part.undefended is None else part.undefended for part in parts])
    ours, theirs = gaps_of(served, threshold), gaps_of(answers, threshold)
    if (served.amax(1) < 1).any() and ((ours - theirs).abs() / ours).nanmedian() < _SAME_GAP:
        return True
    rows, close = hardest(hardened, truth, None)
    rows = rows[: max(close, _FEWEST_HARD)]
    ours, theirs = decide(served[rows], threshold), decide(answers[rows], threshold)
    if len(rows) and balanced_accuracy(theirs, ours) < _SAME_CLASS:
        return False
    return True if close >= _FEWEST_HARD else None
