"""Sentence boundaries, by razdel."""

import razdel


def split_sentences(text: str) -> list[str]:
    """Sentences that also end at every line break, which razdel alone would read past."""
    return [
        sentence.text for line in text.splitlines() if line.strip() for sentence in razdel.sentenize(line)
    ]
