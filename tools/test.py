"""The same as `mmssod test`."""

import sys

from mmssod.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
