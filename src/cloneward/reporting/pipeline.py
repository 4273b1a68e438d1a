"""An audit as a pipeline shows it: summary.md for people, and junit.xml for the test report."""

from xml.etree import ElementTree

from cloneward.evaluation.advice import commands_note
from cloneward.evaluation.limits import outcomes, standing
from cloneward.evaluation.result import Result
from cloneward.evaluation.seed_groups import is_comparison
from cloneward.evaluation.verdict import LOWER_BOUND
from cloneward.evaluation.wording import plain
from cloneward.reporting.baseline import baseline_table
from cloneward.reporting.summary import headline
from cloneward.reporting.tables.defenses import standings_table
from cloneward.reporting.tables.table import markdown_text, to_markdown
from cloneward.reporting.verdict import monitor_sentences, remarks, thieves_table, watermark_sentences

_TAGS = {"failed": "failure", "inconclusive": "error", "skipped": "skipped"}
_COUNTS = {"failures": "failed", "errors": "inconclusive", "skipped": "skipped"}


def render_markdown(result: Result) -> str:
    """Write the verdict, the limits and the main tables as GitHub's Markdown."""
    verdict = result.verdict
    parts = [
        f"## Extraction audit of {markdown_text(result.model.name)}",
        f"**{markdown_text(verdict.headline)}**",
        *map(markdown_text, verdict.paragraphs),
        # Unlike a fence, an indented block cannot be closed by anything in a path.
        "\n".join(f"    {plain(command)}" for command in verdict.commands),
        markdown_text(commands_note(result) if verdict.commands else ""),
        markdown_text(" ".join(standing(result))),
    ]
    tables = [thieves_table(result), baseline_table(result)]
    tables += [standings_table(result)] if is_comparison(result) else []
    parts += [to_markdown(table).rstrip() for table in tables if table and table.rows]
    said = [headline(result), *remarks(result), *monitor_sentences(result), *watermark_sentences(result)]
    parts += [markdown_text(" ".join(said)), f"**{LOWER_BOUND}**"]
    parts.append("\n".join(f"- {markdown_text(doubt)}" for doubt in verdict.doubts))
    return "\n\n".join(filter(None, parts)) + "\n"


def render_junit(result: Result) -> str:
    """Write one JUnit test case for each kind of thief. A case passes only by keeping within a limit."""
    each = outcomes(result)
    counts = {name: str(sum(one.status == status for one in each)) for name, status in _COUNTS.items()}
    counts["tests"] = str(len(each))
    root = ElementTree.Element("testsuites", counts)
    name = plain(f"cloneward: {result.model.name}")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, timestamp=result.created[:19])
    for outcome in each:
        seconds = sum(run.seconds for run in result.runs if run.knowledge == outcome.knowledge)
        named = {"classname": "cloneward.audit", "name": outcome.knowledge, "time": f"{seconds:.1f}"}
        case, message = ElementTree.SubElement(suite, "testcase", named), plain(outcome.message)
        if outcome.status in _TAGS:
            ElementTree.SubElement(case, _TAGS[outcome.status], message=message)
        ElementTree.SubElement(case, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = str(result.verdict)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"
