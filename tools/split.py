import sys

from mmssod.cli import main

sys.exit(main(['split', *sys.argv[1:]]))
