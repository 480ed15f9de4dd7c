"""Planted faults. Each must give a counterexample to the property that it names."""

from verification.bounds import Bound


def within(budget: int, moves: str, trap: str = "orderly", *, warm: bool = True) -> Bound:
    return Bound(budget, tuple(moves.split()), (trap,), warm, kill_on_timeout=False)


# Its name in Lifecycle.tla: the property, and where to look.
IN_THE_MODEL = {
    "kill_after_death_point": ("OneReason", within(3, "ask stop kill")),
    "answered_stays_owed": ("AnsweredOnce", within(2, "ask stop")),
    "backlog_is_forgotten": ("AnsweredOnce", within(2, "ask stop")),
    "senders_check_is_trusted": ("AnsweredOnce", within(2, "ask stop")),
    "backlog_runs_while_exiting": ("NoTurnAfterExit", within(2, "tell stop")),
    "stop_runs_on_stop_again": ("OnStopAtMostOnce", within(2, "stop")),
    "force_spares_on_stop": ("OnStopAsX2", within(1, "kill")),
    "panic_skips_on_stop": ("OnStopAsX2", within(1, "panic")),
    "signal_replaces_kill": ("KillIsFinal", within(2, "kill signal", "false")),
    "panic_replaces_kill": ("KillIsFinal", within(2, "kill panic", warm=False)),
    "nothing_is_held": ("StartIsUndisturbed", within(1, "signal", warm=False)),
    "exiting_counts_as_late": ("NoProcExactlyWhenLate", within(2, "ask stop")),
    "late_link_is_ignored": ("NoProcExactlyWhenLate", within(2, "link stop")),
    "standing_link_is_refused": ("NoProcExactlyWhenLate", within(3, "link panic", "true")),
    "notice_needs_no_link": ("Fences", within(2, "link panic")),
    "down_needs_no_monitor": ("Fences", within(2, "monitor panic")),
    "no_unlink_while_exiting": ("Fences", within(3, "link stop")),
    "link_crosses_unlink": ("LinksAgree", within(3, "link")),
    "unlink_is_one_sided": ("LinksAgree", within(1, "link")),
    "notice_overtakes": ("NoticesComeLast", within(2, "tell panic")),
    "published_before_release": ("NoticesComeLast", within(1, "stop")),
    "parent_is_trapped": ("ParentNeverInHook", within(1, "shutdown", "true")),
    "replaced_at_publication": ("NoOverlap", within(1, "stop")),
    "restart_during_first_start": ("NoRestartOutOfTurn", within(1, "stop", warm=False)),
    "restart_while_closing": ("NoRestartOutOfTurn", within(2, "stop shutdown")),
    "monitor_lost_while_exiting": ("MonitorsFire", within(2, "monitor stop")),
    "links_are_not_told": ("LinksFire", within(1, "panic")),
    "normal_exit_is_final": ("PermanentIsReplaced", within(1, "stop")),
    "drain_is_dropped": ("ShutdownEnds", within(1, "shutdown")),
    "held_signals_are_lost": ("ShutdownEnds", within(2, "stop shutdown")),
}

# Its name: the property, where to look, and the text in `exeunt._rules` with what replaces it.
IN_THE_RULES = {
    "kill_after_death_point": (
        "OneReason",
        within(3, "ask stop kill"),
        ("life.phase > STOPPING or life.force >= force", "life.force >= force"),
    ),
    "force_skips_the_death_point": (
        "AnsweredOnce",
        within(2, "ask kill"),
        ("Life(RELEASING if skips_on_stop", "Life(PUBLISHED if skips_on_stop"),
    ),
    "start_revives": (
        "NoTurnAfterExit",
        within(2, "kill ask", warm=False),
        ("return SERVING if life.phase is STARTING else life", "return SERVING"),
    ),
    "stop_runs_on_stop_again": (
        "OnStopAtMostOnce",
        within(2, "stop"),
        ("if life.phase is not RUNNING:", "if life.phase not in (RUNNING, STOPPING):"),
    ),
    "interrupt_spares_on_stop": (
        "OnStopAsX2",
        within(1, "signal"),
        ("is EXITING and life.force\n", "is EXITING and life.force is _KILL\n"),
    ),
    "signal_replaces_kill": (
        "KillIsFinal",
        within(2, "kill signal", "false"),
        ("life.force >= force", "life.force == force"),
    ),
    "panic_replaces_kill": (
        "KillIsFinal",
        within(2, "kill panic", warm=False),
        ("or life.force or isinstance", "or isinstance"),
    ),
    "nothing_is_held": (
        "StartIsUndisturbed",
        within(1, "signal", warm=False),
        ("return life.phase is STARTING\n", "return False\n"),
    ),
    "links_never_close": (
        "NoProcExactlyWhenLate",
        within(2, "link stop"),
        ("        if self.closed:\n            return False\n", ""),
    ),
    "standing_link_is_refused": (
        "NoProcExactlyWhenLate",
        within(3, "link panic", "true"),
        ("if peer in self.links:\n            return True", "if False:\n            return True"),
    ),
    "notice_needs_no_link": (
        "Fences",
        within(2, "link panic"),
        ("== number and self.unlink(peer)", "== number"),
    ),
    "demonitor_forgets": (
        "Fences",
        within(2, "monitor panic"),
        ("del self.watching[watch]", "pass"),
    ),
    "link_crosses_unlink": (
        "LinksAgree",
        within(3, "link"),
        ("self._unlinking.append(peer)", "pass"),
    ),
    "force_skips_the_release": (
        "NoticesComeLast",
        within(1, "kill"),
        ("Life(RELEASING if skips_on_stop", "Life(PUBLISHED if skips_on_stop"),
    ),
    "parent_is_trapped": (
        "ParentNeverInHook",
        within(1, "shutdown", "true"),
        ("if sender is Sender.PARENT:", "if sender is Sender.PARENT and trap is not True:"),
    ),
    "settles_early": (
        "NoOverlap",
        within(1, "kill"),
        ("Life(RELEASING if skips_on_stop", "Life(SETTLED if skips_on_stop"),
    ),
    "born_running": (
        "NoRestartOutOfTurn",
        within(1, "stop", warm=False),
        ("NEW = Life(STARTING)", "NEW = Life(RUNNING)"),
    ),
    "monitors_never_close": (
        "MonitorsFire",
        within(2, "monitor stop"),
        ("[watch] = None\n        return not self.closed", "[watch] = None\n        return True"),
    ),
    "links_are_not_told": (
        "LinksFire",
        within(1, "panic"),
        ("told = self.links, self.watched_by", "told = {}, self.watched_by"),
    ),
    "nothing_is_restarted": (
        "PermanentIsReplaced",
        within(1, "stop"),
        ('return restart == "permanent"', "return False"),
    ),
    "parent_is_ignored": (
        "ShutdownEnds",
        within(1, "shutdown"),
        ("PARENT:\n        return Effect.DRAIN", "PARENT:\n        return Effect.IGNORE"),
    ),
}
