"""The properties of Lifecycle.tla, under the same names."""

from collections.abc import Callable

from exeunt._rules.lifecycle import Phase
from exeunt._rules.reasons import KILLED, NO_PROC
from verification.rules.actor import SUPERVISOR, Actor
from verification.rules.world import World


def _quiet(world: World, x: Actor, y: Actor) -> bool:
    return not (world.between(x.name, y.name) or world.between(y.name, x.name) or x.held or y.held)


def one_reason(world: World) -> bool:
    return all(
        all(value in (world(source).life.reason, NO_PROC) for _, source, value in x.heard)
        and all(value in (x.life.reason, NO_PROC, "ok") for _, value in x.answers)
        for x in world.actors
    )


def answered_once(world: World) -> bool:
    for request, name in enumerate(world.asked):
        count = sum(answered == request for answered, _ in world(name).answers)
        if count > 1 or (not count and world(name).dead and not world.between("outside", name)):
            return False
    return True


def no_proc_exactly_when_late(world: World) -> bool:
    for x in world.actors:
        if any((value == NO_PROC) != (("ask", ask) in x.late) for ask, value in x.answers):
            return False
        for edge, source, value in x.heard:
            peer = world(source)
            if value == NO_PROC != peer.life.reason and (edge, x.name) not in peer.late:
                return False
        for edge, source in (late for late in x.late if late[0] != "ask"):
            peer = world(source)
            ends = peer.edges.links if edge == "link" else peer.edges.watching
            if peer.alive and x.name in ends and _quiet(world, x, peer):
                return False
    return True


def links_agree(world: World) -> bool:
    return not any(
        x.alive and peer.alive and x.name not in peer.edges.links and _quiet(world, x, peer)
        for x in world.actors
        for peer in map(world, x.edges.links)
    )


def notices_come_last(world: World) -> bool:
    return all(
        all(signal.kind not in ("tell", "exit") for signal in world.between(source, x.name))
        and (world(source).released or (edge, x.name) in world(source).late)
        for x in world.actors
        for edge, source, _ in x.heard
    )


def no_restart_out_of_turn(before: World, after: World) -> bool:
    restarted = before("a2").life is None and after("a2").life is not None
    return not restarted or (before.supervisor.ready and not before.supervisor.closing)


OF_AN_ACTOR: dict[str, Callable[[Actor], bool]] = {
    "OnStopAtMostOnce": lambda x: x.stops <= 1,
    "OnStopAsX2": lambda x: not x.dead or (x.stops == 0) == x.cut_short,
    "KillIsFinal": lambda x: not x.killed or x.life.reason == KILLED,
    "StartIsUndisturbed": lambda x: x.code != "on_start" or x.life.reason in (None, KILLED),
    "ParentNeverInHook": lambda x: SUPERVISOR not in x.hooked,
}
OF_A_STATE: dict[str, Callable[[World], bool]] = {
    "OneReason": one_reason,
    "AnsweredOnce": answered_once,
    "NoProcExactlyWhenLate": no_proc_exactly_when_late,
    "LinksAgree": links_agree,
    "NoticesComeLast": notices_come_last,
    "NoOverlap": lambda world: world("a2").life is None or world("a").gone,
}
OF_AN_ACTORS_STEP: dict[str, Callable[[Actor, Actor], bool]] = {
    "NoTurnAfterExit": lambda x, then: not (x.doomed and x.code is None and then.code == "turn"),
    "Fences": lambda x, then: all(heard[:2] not in x.fenced for heard in then.heard - x.heard),
}
OF_A_STEP: dict[str, Callable[[World, World], bool]] = {
    "NoRestartOutOfTurn": no_restart_out_of_turn,
}
# No behaviour is endless, so liveness is what holds once the runtime has nothing left to do.
AT_REST: dict[str, Callable[[World], bool]] = {
    "MonitorsFire": lambda world: (
        not any(world(peer).dead for x in world.actors for peer in x.edges.watching)
    ),
    "LinksFire": lambda world: (
        not any(x.alive and world(peer).dead for x in world.actors for peer in x.edges.links)
    ),
    "PermanentIsReplaced": lambda world: (
        world.supervisor.closing or not world("a").dead or world("a2").life is not None
    ),
    "ShutdownEnds": lambda world: (
        not world.supervisor.told
        or all(x.life is None or x.is_in(Phase.SETTLED) for x in world.actors)
    ),
}
