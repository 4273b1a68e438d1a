"""What a verification shows and does not show, in words for a reader who is no statistician."""

from typing import NamedTuple

from cloneward.evaluation.wording import p_value_text, percent, plain
from cloneward.reporting.rendering import render
from cloneward.reporting.tables.table import Table
from cloneward.verification.record import STRONG, Verification

_SOURCES = {
    "own": "of the owner's images",
    "edited": "crops and mixtures of the owner's images",
    "pool": "unrelated images",
    "generated": "generated images",
}
_PATTERNS = {"watermark": "The watermark", "decoys": "The false answers"}
_NOT_CLEARED = (
    "This does not clear the suspect. A copy that was made from labels alone, or from few answers, or that "
    "was trained further afterwards, may carry too little of the key to be found."
)
_NO_CLIENTS = "Marks that the server gave to single clients, if any, were not looked for."
_NOT_WHO = (
    "This shows dependence on the answers. It does not show who obtained them, or whether that was allowed."
)


class _Conclusion(NamedTuple):
    headline: str
    tone: str
    paragraphs: list[str]
    conditions: list[str]
    """What was not checked, and must hold for the p-value to."""


def _conclude(found: Verification) -> _Conclusion:
    chance = (
        f"The p-value is {p_value_text(found.p_value)}. A model that owes nothing to the answers of "
        f"{found.model} would match its secret key this well {_how_often(found.p_value)}."
    )
    if found.p_value >= STRONG:
        headline = "This test found no evidence either way."
        if _tests_clients(found) or found.tests[-1].of == found.tests[0].of == "decoys":
            return _Conclusion(headline, "unknown", [chance, _NOT_CLEARED], [])
        return _Conclusion(headline, "unknown", [chance, _NOT_CLEARED, _NO_CLIENTS], [])
    headline = "There is strong evidence that the suspect depends on the owner's answers."
    named = [
        f"It carries the mark of the answers that were served to the client “{test.client}”, with a "
        f"p-value of {p_value_text(test.p_value)}."
        for test in found.tests
        if test.client is not None and test.p_value < STRONG
    ]
    return _Conclusion(headline, "high", [chance, *named, _NOT_WHO], _conditions(found))


def _how_often(p_value: float) -> str:
    if p_value < 1e-12:
        return "less than once in a million million times"
    return f"about once in {float(f'{1 / p_value:.2g}'):,.0f} times" if p_value < 0.1 else "quite often"


def _conditions(found: Verification) -> list[str]:
    conditions = []
    if found.commitment is None:
        conditions.append("There is no commitment, so nothing shows that the key was chosen beforehand.")
    elif not found.commitment_checked:
        conditions.append(
            "The commitment was not compared with a published one. Until it is, nothing shows that the key "
            "was chosen beforehand."
        )
    if not found.probes_committed:
        conditions.append(
            "The test used images that the commitment does not name. The p-value holds only if they were "
            "chosen without the help of the key."
        )
    if _tests_clients(found):
        conditions.append(
            "The clients' names must be those that the server had, and none may be added later."
        )
    return conditions


def _tests_clients(found: Verification) -> bool:
    return any(test.client is not None for test in found.tests)


def verification_summary(found: Verification) -> list[str]:
    """Return the lines that a terminal shows when a verification ends."""
    said = _conclude(found)
    lines = [said.headline, *said.paragraphs, *(f"- {condition}" for condition in said.conditions), ""]
    lines.append(f"{found.suspect} was sent {found.queries:,} images.")
    if found.commitment:
        lines.append(f"Commitment: {found.commitment}")
    return [plain(line) for line in (*lines, *(f"Note: {note}" for note in found.notes))]


def render_verification(found: Verification) -> str:
    """Render a verification as one HTML page."""
    rows = [
        {
            "What was looked for": _PATTERNS.get(test.of, test.of)
            + ("" if test.client is None else f" of the client “{test.client}”"),
            "Score": f"{test.z:.1f}",
            "p-value": p_value_text(test.p_value),
        }
        for test in found.tests
    ]
    note = f"Each p-value allows for the {found.tests_made:,} tests that were made."
    checked = {True: "Yes", False: "No"}
    in_order = found.classes == list(range(len(found.classes)))
    balanced = ", with each class counting equally" if found.agreement_is_balanced else ""
    return render(
        "verification.html",
        found=found,
        said=_conclude(found),
        has_decoys=any(test.of == "decoys" for test in found.tests),
        tests=Table.of("", rows, note if found.tests_made > 1 else ""),
        commitment={
            "Commitment": found.commitment or "None",
            "Compared with a published one": checked[found.commitment_checked],
            "Images are those that it names": checked[found.probes_committed],
            "Compared with the key file": checked[found.key_checked],
        },
        facts={
            "Owner's model": found.model,
            "Suspect": found.suspect,
            "Its file's SHA-256": found.suspect_sha256,
            "How it was asked": found.suspect_preprocessing and f"It {found.suspect_preprocessing}.",
            "Its answers": "The top class only" if found.answers == "label" else "A score for each class",
            "Its classes": "In the owner's order" if in_order else "Matched to the owner's by its answers",
            "Images sent": f"{found.queries:,}",
            "Of which": "; ".join(
                f"{count:,} {_SOURCES.get(name, name)}" for name, count in found.probes.items()
            ),
            "Owner's images": found.data,
            "Same class named": f"For {percent(found.agreement)} of the owner's images{balanced}. "
            "That is no evidence.",
            "Made": f"{found.created} by cloneward {found.cloneward}",
        },
    )
