"""What a verification shows and does not show, in words for a reader who is no statistician."""

from collections.abc import Iterator
from typing import NamedTuple

from cloneward.errors import counted, listed
from cloneward.evaluation.wording import MISSING, p_value_text, percent
from cloneward.reporting.page import render
from cloneward.reporting.tables.table import Table, to_lines
from cloneward.verification.record import STRONG, STRONG_WORDS, ReleaseRecord, Verification, is_strong

_SOURCES = {
    "kept": "images that clients had sent",
    "views": "new views of kept images",
    "own": "of the owner's images",
    "edited": "crops and mixtures of the owner's images",
    "pool": "unrelated images",
    "generated": "generated images",
}
_PATTERNS = {
    "watermark": "The watermark",
    "decoys": "The false answers",
    "tie-breaks": "The tie-breaks",
    "together": "The mark and the tie-breaks together",
}
_DEPENDENCE = {
    False: (
        "was trained on the owner's answers",
        "On new images it goes its own way, so it does not merely pass requests on unchanged.",
    ),
    True: (
        "passes requests on to the owner's model",
        "It gives that model's very answers to new images. So it is a reseller, or it runs a copy of the "
        "owner's file. This is no evidence that anything was trained.",
    ),
    None: (
        "depends on the owner's answers",
        "The test could not tell a model that was trained on them from a reseller who passes requests on.",
    ),
}
_DIGESTS = {"file": "Its file's SHA-256", "folder": "Its folder's SHA-256", "answers": "Its answers' SHA-256"}
_NOT_CLEARED = (
    "This does not clear the suspect. A copy that was made from few answers, or that was trained further "
    "afterwards, may carry too little of the key to be found."
)
_YES = {True: "Yes", False: "No"}


class _Conclusion(NamedTuple):
    headline: str
    tone: str
    paragraphs: list[str]
    conditions: list[str]
    """What the test could not check."""


def _conclude(found: Verification) -> _Conclusion:
    chance = (
        f"The p-value is {p_value_text(found.p_value)}. A model that owes nothing to the answers of "
        f"{found.model} would match its secret key this well {_how_often(found.p_value)}."
    )
    if not is_strong(found.p_value):
        said = [f"{chance} A finding needs a p-value under {p_value_text(STRONG)}.", _NOT_CLEARED]
        if any(test.is_void and test.z > 3 for test in found.tests):
            said[0] = (
                "The suspect matches the key, but so does a control model that never saw the answers. The "
                "file or the images may have been chosen to suit the key, so that match proves nothing."
            )
        return _Conclusion("This test found no evidence either way.", "unknown", said, list(_untested(found)))

    strong = [test for test in found.tests if is_strong(test.p_value)]
    (dependence, why), binds = _DEPENDENCE[found.forwards], any(test.binds_owner for test in strong)
    said = [chance, why]
    if copied := [release for release in found.releases if release.copied and len(found.releases) > 1]:
        names = listed(each.name or f"the release with the commitment {each.commitment}" for each in copied)
        said.append(f"The answers were those of {names}.")
    if accounts := found.accounts or [test.client for test in strong if test.client]:
        names = ", ".join(f"“{name}”" for name in sorted(accounts))
        said.append(f"By the owner's records, they went to the client{'s' * (len(accounts) > 1)} {names}.")
    if found.ties and found.forwards is False:
        said.append("A client who sent fewer than about ten ties cannot be named, even if it took part.")
    elif found.ties:
        said.append("The tie-breaks name no client, since a reseller would follow those of every client.")
    if binds:
        said.append(
            "That the suspect depends on the answers holds against a dishonest owner too, if the "
            "commitment was published before the owner could examine the suspect."
        )
    headline = f"There is {STRONG_WORDS} that the suspect {dependence}"
    headline += "." if binds else ", if the owner's records are honest."
    return _Conclusion(headline, "high", said, list(_conditions(found, binds)))


def _how_often(p_value: float) -> str:
    if p_value < 1e-12:
        return "less than once in a million million times"
    return f"about once in {float(f'{1 / p_value:.2g}'):,.0f} times" if p_value < 0.1 else "quite often"


def _untested(found: Verification) -> Iterator[str]:
    given = [release.name for release in found.releases if release.name] or [found.model]
    looked_for = {test.of for test in found.tests}
    if looked_for & {"watermark", "decoys"}:
        yield (
            f"Each release has a mark of its own, and only those of {listed(given)} were looked for. To "
            "cover other releases, give their files too, or a folder of them."
        )
    else:
        yield "No watermark was looked for. That takes a marked file, and with labels a larger --budget."
    if not found.seal:
        yield "A copy that was trained on labels alone shows only in the evidence that a server keeps."
    if "watermark" in looked_for and not (found.clients_tested or any(test.client for test in found.tests)):
        yield "Marks that the server gave to single clients, if any, were not looked for."


def _conditions(found: Verification, binds: bool) -> Iterator[str]:
    strong = [test for test in found.tests if is_strong(test.p_value)]
    alone = [test for test in strong if test.of != "together"] or strong
    marks = [test for test in alone if test.of != "tie-breaks"]
    pledged = [release.pledge for release in found.releases if release.commitment == found.commitment]
    if marks and found.commitment is None:
        yield "There is no commitment, so nothing shows that the key was chosen beforehand."
    elif marks and not found.commitment_checked:
        yield "The commitment was not compared with a published one, so nothing yet shows its date."
    if marks and not binds and not any(pledged):
        yield (
            "The owner could know this mark before the file was final, as with every file of cloneward "
            "0.1.0. The test cannot rule out that the key was the best of very many, or that the file "
            "was shaped to accuse innocent models, even ones that were trained later."
        )
    if marks and not binds and not found.probes_committed:
        yield (
            "The mark was tested on images that the commitment does not name. Whoever knows the key could "
            "pick images that accuse any model, so a neutral party should repeat the test with its own."
        )
    if any(test.client for test in marks):
        yield "A client's mark comes from its name, so the names must be those that the server had."
    if any(test.of in ("tie-breaks", "together") for test in alone) or (found.ties and found.accounts):
        yield (
            "The tie-breaks rest on the server's record. An owner who kept only the images that were served "
            "their true class could accuse any good model. The control catches only some such records. To "
            "rule one out, have the images labelled, or let a named client compare them with what it sent."
        )
        yield (
            "Only a seal that was published before the owner could examine the suspect rules out a record "
            "that was made to fit it. "
            f"{'Check the date of this one.' if found.seal_checked else 'None was given.'}"
        )


def verification_summary(found: Verification) -> list[str]:
    """Return the lines that a terminal shows when a verification ends."""
    said = _conclude(found)
    lines = [said.headline, *said.paragraphs, *(f"- {condition}" for condition in said.conditions), ""]
    lines.append(f"{found.suspect} was sent {counted(found.queries, 'image')}.")
    if found.commitment:
        lines.append(f"Commitment: {found.commitment}")
    return to_lines(*lines, *(f"Note: {note}" for note in found.notes))


def _tests_table(found: Verification) -> Table:
    """It names a client only on evidence."""
    rows = []
    for test in (test for test in found.tests if test.client is None or is_strong(test.p_value)):
        pattern = _PATTERNS.get(test.of, test.of)
        pattern += "" if test.client is None else f" of the client “{test.client}”"
        if test.release is not None and len(found.releases) > 1:
            pattern += f" in {found.releases[test.release].name}"
        p_value = "void" if test.is_void else p_value_text(test.p_value)
        control = MISSING if test.control_p_value is None else p_value_text(test.control_p_value)
        rows.append([pattern, f"{test.z:.1f}", p_value, control])
    note = f"Each p-value allows for the {found.tests_made:,} tests made." if found.tests_made > 1 else ""
    header = ["What was looked for", "Score", "p-value", "That of the controls"]
    return Table("", header, rows, note).without_blank_columns()


def render_verification(found: Verification) -> str:
    """Render a verification as one HTML page."""
    only = ReleaseRecord(name=found.model, **found.model_dump(include={"commitment", "probes_committed"}))
    outcomes = [tie.outcome for tie in found.ties]
    in_order = found.classes == list(range(len(found.classes)))
    agreed = "kept images, it names a likely" if found.seal else "owner's images, it names the same"
    agreed += " class, with each class counting equally" if found.agreement_is_balanced else " class"
    return render(
        "verification.html",
        found=found,
        said=_conclude(found),
        threshold=p_value_text(STRONG),
        looked_for=[test.of for test in found.tests],
        followed=(outcomes.count(1), outcomes.count(-1)),
        tests=_tests_table(found),
        releases=[
            {
                "Release": release.name or "Known only from the kept images",
                "Commitment": release.commitment or "None",
                "Fixed before its mark": release.pledge,
                "Beacon": release.beacon,
                "Names these images": release.name and _YES[release.probes_committed],
            }
            for release in found.releases or [only]
        ],
        checks={
            "Commitment compared": _YES[found.commitment_checked],
            "Key file compared": _YES[found.key_checked],
            "Seal of the kept images": found.seal,
            "Seal compared": found.seal and _YES[found.seal_checked],
        },
        facts={
            "Suspect": found.suspect,
            "Its answers' SHA-256": found.answers_sha256,
            _DIGESTS[found.suspect_sha256_of]: found.suspect_sha256,
            "How it was asked": found.suspect_preprocessing and f"It {found.suspect_preprocessing}.",
            "Its answers": "The top class only" if found.answers == "label" else "A score for each class",
            "Its classes": "In the owner's order" if in_order else "Matched to the owner's by its answers",
            "Images sent": f"{found.queries:,}",
            "Of which": "; ".join(f"{n:,} {_SOURCES.get(name, name)}" for name, n in found.probes.items()),
            "Owner's images": found.data,
            "Agreement": f"For {percent(found.agreement)} of the {agreed}. That is no evidence.",
            "Made": f"{found.created} by cloneward {found.cloneward}",
        },
    )
