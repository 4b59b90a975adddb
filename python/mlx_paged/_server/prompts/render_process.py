"""A program that renders one chat template: JSON comes in, and the prompt goes out.

A template from a request can loop for ever or fill the memory, and only a process can be stopped.
"""

import contextlib
import json
import os
import resource
import signal
import sys


def main() -> None:
    max_bytes, max_characters, seconds = map(int, sys.argv[1:])
    signal.alarm(seconds)  # in case the server exits, and is not there to stop it
    os.nice(10)
    from transformers.utils.chat_template_utils import render_jinja_template

    with contextlib.suppress(ValueError):  # macOS refuses to set it
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    try:
        text = render_jinja_template(**json.load(sys.stdin.buffer))[0][0]
        sys.stdout.buffer.write(text[: max_characters + 1].encode())
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
