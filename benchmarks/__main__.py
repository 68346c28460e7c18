"""Run a speed, memory or fault-tolerance benchmark. COMMAND --help lists its options.

Training speed and accuracy have their own scripts: train_speed.py, accuracy.py and hard_cases.py.
"""

import argparse
import ast
import sys
from importlib import import_module
from pathlib import Path

from mmssod.utils.memory import enable_memory_tuning

# Each command's summary line. The modules are parsed, as importing them all would be slow.
COMMANDS = {
    path.stem.replace('_', '-'): ast.get_docstring(ast.parse(path.read_bytes())).splitlines()[0]
    for path in sorted(Path(__file__).with_name('commands').glob('[a-z]*.py'))
}


def main(argv: list[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        'python -m benchmarks',
        description=__doc__,
        epilog='commands:\n' + '\n'.join(f'  {name:20}{text}' for name, text in COMMANDS.items()),
        formatter_class=formatter,
    )
    parser.add_argument('command', choices=COMMANDS, metavar='COMMAND')
    command = parser.parse_args(argv[:1]).command
    # Import only this command: the others' imports would change its memory use and startup time.
    module = import_module(f'benchmarks.commands.{command.replace("-", "_")}')
    parser = argparse.ArgumentParser(
        f'{parser.prog} {command}', description=module.__doc__, formatter_class=formatter
    )
    module.add_arguments(parser)
    enable_memory_tuning()  # As the `mmssod` command does.
    module.run_benchmark(parser.parse_args(argv[1:]))


if __name__ == '__main__':
    main(sys.argv[1:])
