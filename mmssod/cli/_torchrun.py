"""torchrun wrapper that suppresses the launcher's tracebacks, which obscure a rank's error."""

import os
import sys

import torch
from torch.distributed import DistNetworkError, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    args = run.parse_args(sys.argv[1:])
    # Without GPUs the ranks share the cores; torchrun would give each of them one thread.
    thread_count = (
        1 if torch.cuda.is_available() else torch.get_num_threads() // int(args.nproc_per_node)
    )
    os.environ.setdefault('OMP_NUM_THREADS', str(max(thread_count, 1)))
    # On a signal the ranks finish the step and save, which can exceed torchrun's 30 s timeout.
    os.environ.setdefault('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', '300')
    try:
        run.run(args)
    except DistNetworkError as error:
        reason = str(error).splitlines()[0]
        print(f'Rendezvous failed ({reason}): check MASTER_ADDR and PORT.', file=sys.stderr)
        return 1
    except SignalException as interruption:
        return 128 + interruption.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f'Rank {rank} was killed by {failure.signal_name()}.', file=sys.stderr)
        return failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
    return 0


if __name__ == '__main__':
    sys.exit(main())
