"""What the header of a column says that it holds."""

import re

IMAGE = re.compile(r"(image|img)?(file)?(name|path|id)?s?")
LABEL = re.compile(r"(label|class|category|target|y)(s|id|idx|index|name)?")
SPLIT = re.compile(r"split|set|subset|partition|usage")
REMARK = re.compile(r"(note|remark|comment|description)s?")
ROW_NUMBER = re.compile(r"index|idx|row|unnamed0|indexlevel0")


def says(kind: re.Pattern[str], header: str) -> bool:
    return bool(kind.fullmatch(re.sub(r"[\W_]", "", header.lower())))
