"""Sentence boundaries, by razdel."""

import re

import razdel

# razdel slows down more than linearly on a long line without sentence ends, so it gets pieces of one.
_LINE = re.compile(r"[^\n]{1,20000}(?=\n|$)|[^\n]{1,20000}(?<=[.!?])(?= )|[^\n]{1,20000}")


def sentence_ends(text: str) -> list[int]:
    """The place after each sentence. A line break ends one too."""
    return [
        line.start() + one.stop
        for line in _LINE.finditer(text)
        if line[0].strip()
        for one in razdel.sentenize(line[0])
    ]


def split_sentences(text: str) -> list[str]:
    """Sentences that also end at every line break, which razdel alone would read past."""
    return [
        sentence.text for line in text.splitlines() if line.strip() for sentence in razdel.sentenize(line)
    ]
