"""English and Chinese text as sentences, and a reply as the claims that it makes."""

from itertools import pairwise

import regex

CLOSERS = r"""["'”’」』）)\]*]*"""
ABBREVIATION = r"\b(?:\p{Lu}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|No|Inc|Ltd|Co|Gen|Rev|vs|v|c|ca|e\.g|i\.e|approx|Ph\.D)\."
SENTENCE_END = regex.compile(
    rf"[。！？；]+{CLOSERS}|[!?]+{CLOSERS}(?=\p{{Han}})|[.!?](?<!{ABBREVIATION}){CLOSERS}(?=\s+[^\p{{Ll}}\s])"
)
LIST_MARK = r"[-*+•>][ \t]|\d{1,3}(?:[.)][ \t]|[、）])"
BLOCK_START = regex.compile(rf"(?m)\n\s*\n|^[ \t]*(?:{LIST_MARK}|(?=#+ |\|))|(?<=^#+ .*|[:：])\n")
CODE = regex.compile(r"(?s)```.*?```")
NO_CLAIM = regex.compile(
    rf"^#+ |[?？]{CLOSERS}$|^[^\d,，]*[:：]{CLOSERS}$|^[\W_]*$"
)  # heading, question, lead-in, rule


def sentences(text: str) -> list[str]:
    """A single line break ends no sentence, because documents are often wrapped."""
    found = []
    for block in BLOCK_START.split(text):
        line = " ".join(regex.sub(r"(?<=\p{Han})\n(?=\p{Han})", "", block).split())
        ends = [0, *(end.end() for end in SENTENCE_END.finditer(line)), len(line)]
        found += [line[start:end].strip() for start, end in pairwise(ends)]
    return list(filter(None, found))


def claims_of(reply: str) -> list[str]:
    said = sentences(CODE.sub("\n\n", reply))
    return [sentence.replace("**", "") for sentence in said if not NO_CLAIM.search(sentence)]
