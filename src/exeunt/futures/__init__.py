"""A process pool that can kill: a drop-in for `ProcessPoolExecutor`. See docs/executor.md."""

# It stands on the public API. A program's threads use the first two modules:
#
#     _executor     The arguments, `submit`, `map` and `shutdown`
#     _future       One call, and its cancellation
#     _engine       What the threads share with the dispatcher, and the thread that outlasts it
#     _dispatcher   The actor that starts and replaces workers, and shares out the queue
#     _slot         One worker as the dispatcher sees it: batches, deadlines and kills
#     _worker       The actor in each worker process
#     _pickles      How small calls and results travel

from exeunt.futures._errors import TaskTimeout, WorkerLost
from exeunt.futures._executor import Executor

__all__ = ["Executor", "TaskTimeout", "WorkerLost"]
