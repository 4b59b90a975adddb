"""argparse takes any unambiguous start of a flag, so a new flag could break a user's script."""

# By command: the shortest start that meant a flag in version 0.1.0, where newer flags share it.
_RELEASED = {
    "generate": {"--k": "--kv-cache-dtype", "--p": "--prompt", "--t": "--token-budget"},
    "serve": {"--n": "--num-draft-tokens"},
}


def expand_abbreviations(words: list[str]) -> list[str]:
    """The words of a command line, from the command's name on, with those flags in full."""
    released = _RELEASED.get(words[0], {}) if words else {}

    def expand(word: str) -> str:
        start, equals, value = word.partition("=")
        for shortest, flag in released.items():
            if start.startswith(shortest) and flag.startswith(start):
                return flag + equals + value
        return word

    return list(map(expand, words))
