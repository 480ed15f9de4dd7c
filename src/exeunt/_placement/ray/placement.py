"""The option that puts an actor on a Ray cluster."""

from __future__ import annotations

from functools import partial
from typing import Any, final

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'exeunt.ray needs Ray. In a clone of Exeunt, run: pip install ".[ray]"', name=error.name
    ) from error

from exeunt._placement.limits import MAX_MESSAGE_SIZE, check_message_size, packer
from exeunt._placement.ray.node import RayNode
from exeunt._placement.ray.worker import RayWorker
from exeunt._placement.remote.downlink import place
from exeunt._runtime import Cell, ChildRecord, Node, Packer, Placement, Spec

_ACTOR_CLASS = ray.remote(RayNode)

# Each new call makes the one before it return, so two threads are in use and the others are spare.
_FIXED = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 4}
_REFUSED = {
    "max_restarts": "Put the actor under a Supervisor, which does the restarting",
    "max_task_retries": "A request is never repeated; catch ActorStopped and ask again",
    "max_concurrency": "An actor runs one turn at a time; use a Pool",
    "max_pending_calls": "Bound the actor's mailbox instead",
    "lifetime": "An actor ends with its system",
    "get_if_exists": "Use DynamicSupervisor.ensure_child",
}


@final
class OnRay(Placement):
    """Runs an actor, with its children, in a Ray actor. Call `ray.init()` before spawning it.

    Args:
        max_message_size: The most bytes that a message or a result may take when pickled.
        ray_options: For Ray's scheduler, such as `num_cpus`, `resources` or `runtime_env`.
    """

    __slots__ = ("_limit", "_options")

    def __init__(self, *, max_message_size: int = MAX_MESSAGE_SIZE, **ray_options: Any) -> None:
        check_message_size(max_message_size)
        for name in ray_options.keys() & _REFUSED:
            raise ValueError(f"OnRay does not take {name}. {_REFUSED[name]}.")
        _ACTOR_CLASS.options(**ray_options)  # Ray checks them
        self._limit = max_message_size
        self._options = ray_options

    def __repr__(self) -> str:
        return f"OnRay({', '.join(f'{key}={value!r}' for key, value in self._options.items())})"

    def _place(
        self, main_node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> Cell:
        start = partial(RayWorker, _ACTOR_CLASS, self._options | _FIXED)
        return place(main_node, spec, parent, record, self._limit, start)

    def _packer(self) -> Packer:
        return packer(self._limit)
