"""The same as `mmssod train`."""

import sys

from mmssod.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
