"""An HTML page as a reader meets it."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.rows, self._words, self._inside = [], [], [], None
        self.feed(html)
        self.text = " ".join("".join(self._words).split())

    def attribute(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._inside = tag
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._inside = None
        self._words.append(" ")

    def handle_data(self, data):
        if self._inside != "style":
            self._words.append(data)
        if self._inside in ("td", "th"):
            self.rows[-1][-1] += data
