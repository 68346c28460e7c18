"""The `mmssod` command.

Each command is a module here with a docstring (its help, ending in an example),
`add_arguments(parser)` and `run(args)`. Heavy imports go inside `run`, so `--help` is instant.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from mmssod.errors import Interrupted, UserError, format_error
from mmssod.utils.memory import enable_memory_tuning
from mmssod.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='mmssod', description='Train object detectors on labeled and unlabeled images.'
    )
    parser.add_argument('--version', action='version', version=__version__)
    subparsers = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')
    for name in (info.name for info in iter_modules(__path__) if not info.name.startswith('_')):
        module = import_module(f'{__name__}.{name}')
        description = module.__doc__ or ''
        subparser = subparsers.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run, report_usage_error=subparser.error)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    enable_memory_tuning()
    args, unknown_args = build_parser().parse_known_args(argv)
    if unknown_args:  # Reported by the subparser, so that the command's usage is shown.
        args.report_usage_error(f'unrecognized arguments: {" ".join(unknown_args)}')
    try:
        return args.run(args) or 0
    except (UserError, OSError) as error:
        print(f'mmssod {args.command}: error: {format_error(error)}', file=sys.stderr)
        return 1
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return interruption.status
    except KeyboardInterrupt:
        return 130
