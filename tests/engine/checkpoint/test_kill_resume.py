import re
import subprocess
import sys

from benchmarks import REPOSITORY_ROOT


def test_randomly_killed_run_matches_uninterrupted_run():
    options = ['--cfg-options', 'randomness.seed=7', 'default_hooks.checkpoint.interval=4']
    command = [sys.executable, '-m', 'benchmarks', 'kill-resume', '--kills', '3', '--steps', '14']
    output = subprocess.check_output(command + options, cwd=REPOSITORY_ROOT, text=True, timeout=600)
    assert re.search(
        r'[23] kills, \d during a checkpoint write: 0 of \d{3,} entries differ', output
    )
