"""Runs mlx-lm's OpenAI-compatible server on paged caches, within a memory budget."""

import argparse
import logging
import sys


def add_command(parser: argparse.ArgumentParser) -> None:
    # Most flags are mlx-lm's, which is an extra and slow to import. So nothing counts as a flag
    # here, not even --help, and `run` parses them.
    parser.prefix_chars = "\0"
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        from .. import lm  # noqa: F401  Without mlx-lm, its error says what to install.
        from .._server import flags, http

        options = flags.parse(arguments.flags, __doc__)
        logging.basicConfig(
            level=options.log_level, format="%(asctime)s - %(levelname)s - %(message)s"
        )
        with http.Server(options) as server:
            server.serve_forever()
    except (ImportError, ValueError) as error:
        print(f"mlx-paged serve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
