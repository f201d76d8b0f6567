"""Adapts the docstrings, which are written to be read in the source, for the reference."""

import re

import griffe


class ForTheReference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is None:
            return
        text = obj.docstring.value
        # Markdown would take an example's >>> for a quotation.
        text = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)
        text = re.sub(r"<BLANKLINE>| +# doctest: .*", "", text)
        # In "a, b: ...", the parser would take b for the type of a.
        shared = r"^    \w+(, \w+)+:"
        obj.docstring.value = re.sub(shared, lambda x: x[0].replace(", ", ","), text, flags=re.M)
