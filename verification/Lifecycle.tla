------------------------------- MODULE Lifecycle -------------------------------
(* The lives of a supervisor's children: "a", which is permanent, its replacement "a2", and "b",  *)
(* which is temporary. Each is alone on a node, so all that passes between two of them is a       *)
(* signal in flight on a FIFO channel, and whatever a sender checked may be stale on arrival.     *)
(*                                                                                                *)
(* A *move* is something that a program chooses to do, and there is a budget of them. Every other *)
(* step is the runtime's. `Is("...")` marks a planted fault, which the runner switches on.        *)
EXTENDS Naturals, Sequences, FiniteSets

CONSTANTS
    Budget,         \* how many moves a behaviour may have
    Moves,          \* which kinds
    Traps,          \* the values of trap_exit to try, for a and for b
    Warm,           \* begin with a and b running, linked or not, and b monitoring a
    KillOnTimeout,  \* whether the supervisor may follow a shutdown with a kill
    Fault

VARIABLES actor, chan, sup, budget, asked
vars == <<actor, chan, sup, budget, asked>>

Is(fault) == Fault = fault
Actors == {"a", "b", "a2"}
Nodes == Actors \cup {"sup", "outside"}
Requests == <<"r1", "r2", "r3", "r4", "r5">>
Range(s) == {s[i] : i \in DOMAIN s}

Unborn(trap) == [
    phase |-> "unborn",
    code |-> "none",    \* what runs: "on_start", "turn" or "on_stop". Exiting with none, and with
                        \* no force, is "on_stop pending".
    reason |-> "none",
    force |-> 0,        \* 1 after an untrapped signal, 2 after a kill
    trap |-> trap, started |-> FALSE, released |-> FALSE,
    held |-> <<>>, mailbox |-> <<>>, request |-> "none", owed |-> {},
    links |-> {}, unlinking |-> [p \in Actors |-> 0], watching |-> {}, watchers |-> {},
    out |-> <<>>,       \* what this step sends
    \* History, which only the properties read.
    stops |-> 0, cutShort |-> FALSE, killed |-> FALSE, answers |-> <<>>,
    heard |-> {}, hooked |-> {}, late |-> {}, fenced |-> {}]

Dead(r) == r.phase \in {"releasing", "published", "settled"}
Alive(r) == r.phase # "unborn" /\ ~Dead(r)
Exiting(r) == r.phase \in {"exiting", "stopping"}

--------------------------------------------------------------------------------
(* One actor's state, as functions from a record to the next. *)

Send(r, to, kind, value) == [r EXCEPT !.out = Append(@, [to |-> to, kind |-> kind, value |-> value])]

RECURSIVE SendAll(_, _, _, _)
SendAll(r, peers, kind, value) ==
    IF peers = {} THEN r
    ELSE LET p == CHOOSE p \in peers : TRUE IN SendAll(Send(r, p, kind, value), peers \ {p}, kind, value)

Answer(r, request, value) == [r EXCEPT !.answers = Append(@, <<request, value>>), !.owed = @ \ {request}]

RECURSIVE FailOwed(_)
FailOwed(r) == IF r.owed = {} THEN r ELSE FailOwed(Answer(r, CHOOSE q \in r.owed : TRUE, r.reason))

Exit(r, reason) == [r EXCEPT !.reason = reason, !.phase = IF @ = "stopping" THEN @ ELSE "exiting"]

\* X3: which cause prevails.
Stop(r, reason) ==
    IF r.phase = "running" \/ (Is("stop_runs_on_stop_again") /\ r.phase = "stopping")
    THEN [r EXCEPT !.reason = reason, !.phase = "exiting"] ELSE r

Force(r, reason, force) ==
    LET noted == [r EXCEPT !.cutShort = @ \/ r.stops = 0, !.killed = @ \/ force = 2] IN
    IF r.force >= force /\ ~Is("signal_replaces_kill") THEN noted
    ELSE [Exit(noted, reason) EXCEPT !.force = force]

Panic(r) ==
    IF r.phase = "starting" THEN Force(r, "panic", 1)
    ELSE IF r.force > 0 /\ ~Is("panic_replaces_kill") THEN r
    ELSE IF Is("panic_skips_on_stop") THEN [Exit(r, "panic") EXCEPT !.force = 1]
    ELSE Exit(r, "panic")

\* S1 to S3: what a signal or a link's notice does.
Effect(r, s) ==
    CASE r.trap = "false" -> IF s.value = "normal" THEN "ignore" ELSE "interrupt"
      [] r.trap = "true" -> IF s.from = "sup" /\ ~Is("parent_is_trapped") THEN "drain" ELSE "queue"
      [] r.trap = "orderly" ->
            IF s.from = "sup" \/ s.value = "shutdown" THEN "drain"
            ELSE IF s.value = "normal" \/ Exiting(r) THEN "ignore" ELSE "interrupt"

Hear(r, edge, s) == [r EXCEPT !.heard = @ \cup {[edge |-> edge, from |-> s.from, value |-> s.value]}]
Queue(r, kind, s) == [r EXCEPT !.mailbox = Append(@, [s EXCEPT !.kind = kind])]

Apply(r, s) ==
    IF s.kind = "stop" THEN Stop(r, s.value)
    ELSE IF s.kind = "notice" /\ s.from \notin r.links /\ ~Is("notice_needs_no_link") THEN r
    ELSE LET t == IF s.kind = "notice" THEN [Hear(r, "link", s) EXCEPT !.links = @ \ {s.from}] ELSE r IN
         CASE Effect(r, s) = "ignore" -> t
           [] Effect(r, s) = "interrupt" -> Force(t, s.value, 1)
           [] Effect(r, s) = "drain" -> Queue(t, "drain", s)
           [] Effect(r, s) = "queue" -> Queue(t, "trapped", s)

RECURSIVE ApplyHeld(_)
ApplyHeld(r) == IF r.held = <<>> THEN r ELSE ApplyHeld(Apply([r EXCEPT !.held = Tail(@)], Head(r.held)))

Unlinked(r, s) == Send([r EXCEPT !.links = @ \ {s.from}], s.from, "unlinked", "")

ReceiveAlive(r, s) ==
    CASE s.kind = "kill" -> Force(r, "killed", 2)
      [] s.kind \in {"stop", "exit", "notice"} ->
            IF r.phase = "starting" /\ ~Is("nothing_is_held")
            THEN [r EXCEPT !.held = Append(@, s)] ELSE Apply(r, s)
      [] s.kind \in {"tell", "drain"} -> Queue(r, s.kind, s)
      [] s.kind = "ask" ->
            IF Is("exiting_counts_as_late") /\ Exiting(r) THEN Answer(r, s.value, "noproc")
            ELSE [Queue(r, "ask", s) EXCEPT !.owed = @ \cup {s.value}]
      \* A link that crossed an unlink is dropped, since that unlink will undo its other end.
      [] s.kind = "link" ->
            IF r.unlinking[s.from] > 0 /\ ~Is("link_crosses_unlink") THEN r
            ELSE [r EXCEPT !.links = @ \cup {s.from}]
      [] s.kind = "unlink" -> IF Is("unlink_is_one_sided") THEN Send(r, s.from, "unlinked", "") ELSE Unlinked(r, s)
      [] s.kind = "unlinked" -> [r EXCEPT !.unlinking[s.from] = @ - 1]
      [] s.kind = "monitor" ->
            IF Is("monitor_lost_while_exiting") /\ Exiting(r) THEN r
            ELSE [r EXCEPT !.watchers = @ \cup {s.from}]
      [] s.kind = "demonitor" -> [r EXCEPT !.watchers = @ \ {s.from}]
      [] s.kind = "down" ->
            IF s.from \in r.watching \/ Is("down_needs_no_monitor")
            THEN [Queue(Hear(r, "monitor", s), "down", s) EXCEPT !.watching = @ \ {s.from}] ELSE r

ReceiveDead(r, s) ==
    LET Late(what) == [r EXCEPT !.late = @ \cup {what}] IN
    CASE s.kind = "ask" ->
            IF Is("senders_check_is_trusted") THEN r ELSE Answer(Late(<<"ask", s.value>>), s.value, "noproc")
      \* A link that it already has is not late: its notice is still to come.
      [] s.kind = "link" ->
            IF s.from \in r.links
            THEN IF Is("standing_link_is_refused") THEN Send(r, s.from, "notice", "noproc") ELSE r
            ELSE IF Is("late_link_is_ignored") THEN Late(<<"link", s.from>>)
            ELSE Send(Late(<<"link", s.from>>), s.from, "notice", "noproc")
      [] s.kind = "monitor" -> Send(Late(<<"monitor", s.from>>), s.from, "down", "noproc")
      [] s.kind = "unlink" -> Unlinked(r, s)
      [] s.kind = "kill" /\ Is("kill_after_death_point") -> [r EXCEPT !.reason = "killed"]
      [] OTHER -> r

\* The code that was running is over.
Leave(r) == [r EXCEPT !.code = "none", !.request = "none"]

Return(r) ==
    IF r.phase = "starting"
    THEN LET t == Send([Leave(r) EXCEPT !.phase = "running", !.started = TRUE], "sup", "started", "") IN
         IF Is("held_signals_are_lost") THEN [t EXCEPT !.held = <<>>] ELSE ApplyHeld(t)
    ELSE IF r.request = "none" \/ r.force > 0 THEN Leave(r)
    ELSE IF Is("answered_stays_owed") THEN [Leave(Answer(r, r.request, "ok")) EXCEPT !.owed = r.owed]
    ELSE Leave(Answer(r, r.request, "ok"))

Take(r) ==
    LET m == Head(r.mailbox)  t == [r EXCEPT !.mailbox = Tail(@)] IN
    IF m.kind = "drain" THEN IF Is("drain_is_dropped") THEN t ELSE Stop(t, m.value)
    ELSE [t EXCEPT !.code = "turn",
                   !.request = IF m.kind = "ask" THEN m.value ELSE "none",
                   !.hooked = IF m.kind = "trapped" THEN @ \cup {m.from} ELSE @]

Die(r) ==
    LET t == [r EXCEPT !.phase = "releasing", !.mailbox = <<>>, !.held = <<>>, !.watching = {}] IN
    IF Is("backlog_is_forgotten") THEN [t EXCEPT !.owed = {}] ELSE FailOwed(t)

Publish(r) ==
    LET t == SendAll(SendAll(r, IF Is("links_are_not_told") THEN {} ELSE r.links, "notice", r.reason),
                     r.watchers, "down", r.reason) IN
    [Send(t, "sup", "exited", "") EXCEPT !.phase = "published", !.links = {}, !.watchers = {}]

--------------------------------------------------------------------------------
(* Steps. *)

Signal(from, kind, value) == [from |-> from, kind |-> kind, value |-> value]
Post(from, to, kind, value) == chan' = [chan EXCEPT ![from][to] = Append(@, Signal(from, kind, value))]

RECURSIVE Carry(_, _, _)
Carry(c, x, out) ==
    IF out = <<>> THEN c
    ELSE LET o == Head(out)  s == Signal(x, o.kind, o.value) IN
         Carry([c EXCEPT ![x][o.to] = IF Is("notice_overtakes") /\ o.kind \in {"notice", "down"}
                                      THEN <<s>> \o @ ELSE Append(@, s)], x, Tail(out))

Become(x, r, c) == actor' = [actor EXCEPT ![x] = [r EXCEPT !.out = <<>>]] /\ chan' = Carry(c, x, r.out)
Step(x, r) == Become(x, r, chan)

Deliver(from, x) ==
    /\ chan[from][x] # <<>>
    /\ LET r == actor[x]  s == Head(chan[from][x]) IN
       Become(x, IF Dead(r) THEN ReceiveDead(r, s) ELSE ReceiveAlive(r, s),
              [chan EXCEPT ![from][x] = Tail(@)])

Run(x) ==
    LET r == actor[x]  idle == r.code = "none" IN
    \/ ~idle /\ Step(x, Return(r))
    \/ /\ idle /\ r.mailbox # <<>>
       /\ r.phase = "running" \/ (Is("backlog_runs_while_exiting") /\ r.phase = "exiting")
       /\ Step(x, Take(r))
    \/ /\ idle /\ r.phase = "exiting" /\ (r.force = 0 \/ Is("force_spares_on_stop"))
       /\ Step(x, [r EXCEPT !.phase = "stopping", !.code = "on_stop", !.stops = @ + 1])
    \/ idle /\ (r.phase = "stopping" \/ (r.phase = "exiting" /\ r.force > 0)) /\ Step(x, Die(r))
    \/ r.phase = "releasing" /\ ~r.released /\ Step(x, [r EXCEPT !.released = TRUE])
    \/ r.phase = "releasing" /\ (r.released \/ Is("published_before_release")) /\ Step(x, Publish(r))
    \/ r.phase = "published" /\ Step(x, Send([r EXCEPT !.phase = "settled"], "sup", "settled", ""))

\* The supervisor knows only what its children have told it.
Knows(kind, x) == <<kind, x>> \in sup.knows
Launch(x) == Step(x, [actor[x] EXCEPT !.phase = "starting", !.code = "on_start"])
Left == {x \in Actors : actor[x].phase # "unborn" /\ ~Knows("settled", x)}
Newest == IF "b" \in Left THEN "b" ELSE IF "a2" \in Left THEN "a2" ELSE "a"
Becomes(phase) == sup' = [sup EXCEPT !.phase = phase] /\ UNCHANGED <<actor, chan>>

MayRestart ==
    \/ sup.phase = "running" /\ ~(Is("normal_exit_is_final") /\ actor["a"].reason = "normal")
    \/ sup.phase = "starting" /\ Is("restart_during_first_start")
    \/ sup.phase = "closing" /\ Is("restart_while_closing")

Supervise ==
    \/ \E x \in Actors :
        /\ chan[x]["sup"] # <<>>
        /\ sup' = [sup EXCEPT !.knows = @ \cup {<<Head(chan[x]["sup"]).kind, x>>}]
        /\ chan' = [chan EXCEPT ![x]["sup"] = Tail(@)] /\ UNCHANGED actor
    \/ /\ sup.phase = "starting"
       /\ \/ Knows("started", "a") /\ actor["b"].phase = "unborn" /\ Launch("b") /\ UNCHANGED sup
          \/ Knows("started", "b") /\ Becomes("running")
          \/ (\E x \in {"a", "b"} : Knows("settled", x) /\ ~Knows("started", x)) /\ Becomes("closing")
    \/ /\ MayRestart /\ actor["a2"].phase = "unborn" /\ Knows("started", "a")
       /\ Knows(IF Is("replaced_at_publication") THEN "exited" ELSE "settled", "a")
       /\ Launch("a2") /\ UNCHANGED sup
    \* Unlike the real one it does not wait for a replacement's start, which gives more races.
    \/ sup.phase = "running" /\ sup.told /\ Becomes("closing")
    \/ /\ sup.phase = "closing" /\ Left # {}
       /\ \E kind \in IF <<"exit", Newest>> \in sup.sent /\ KillOnTimeout THEN {"kill"} ELSE {"exit"} :
            /\ <<kind, Newest>> \notin sup.sent
            /\ sup' = [sup EXCEPT !.sent = @ \cup {<<kind, Newest>>}]
            /\ Post("sup", Newest, kind, "shutdown") /\ UNCHANGED actor
    \/ sup.phase = "closing" /\ Left = {} /\ Becomes("stopped")

Runtime ==
    /\ \/ \E x \in Actors : (Run(x) \/ \E from \in Nodes : Deliver(from, x)) /\ UNCHANGED sup
       \/ Supervise
    /\ UNCHANGED <<budget, asked>>

\* What an actor's code can do. One that is idle does it in a timer's turn.
Act(x) ==
    /\ actor[x].code # "none" \/ actor[x].phase = "running"
    /\ LET r == [actor[x] EXCEPT !.code = IF @ = "none" THEN "turn" ELSE @] IN
       \/ "panic" \in Moves /\ Step(x, Leave(Panic(r)))
       \/ \E p \in {p \in Actors \ {x} : actor[p].phase # "unborn"} :
            \/ "tell" \in Moves /\ Step(x, Send(r, p, "tell", ""))
            \/ "signal" \in Moves /\ \E v \in {"failure", "shutdown"} : Step(x, Send(r, p, "exit", v))
            \/ /\ "link" \in Moves /\ p \notin r.links
               /\ LET t == Send([r EXCEPT !.links = @ \cup {p}, !.fenced = @ \ {<<"link", p>>}], p, "link", "")
                      crosses == \E s \in Range(chan[p][x]) : s.kind = "unlink" IN
                  /\ chan' = Carry(chan, x, t.out)
                  /\ actor' = [actor EXCEPT ![x] = [t EXCEPT !.out = <<>>],
                                            ![p].fenced = IF crosses THEN @ ELSE @ \ {<<"link", x>>}]
            \/ /\ "link" \in Moves /\ p \in r.links
               /\ LET t == [r EXCEPT !.fenced = @ \cup {<<"link", p>>}] IN
                  IF Is("no_unlink_while_exiting") /\ Exiting(r) THEN Step(x, t)
                  ELSE Step(x, Send([t EXCEPT !.links = @ \ {p}, !.unlinking[p] = @ + 1], p, "unlink", ""))
            \* One monitor for each pair, so that it needs no identity.
            \/ /\ "monitor" \in Moves /\ p \notin r.watching /\ <<"monitor", p>> \notin r.fenced
               /\ ~\E h \in r.heard : h.edge = "monitor" /\ h.from = p
               /\ Step(x, Send([r EXCEPT !.watching = @ \cup {p}], p, "monitor", ""))
            \/ /\ "monitor" \in Moves /\ p \in r.watching
               /\ Step(x, Send([r EXCEPT !.watching = @ \ {p}, !.fenced = @ \cup {<<"monitor", p>>}],
                               p, "demonitor", ""))

\* The caller sees that the actor is alive, which need not be so when the signal gets there.
FromOutside(x) ==
    /\ Alive(actor[x]) /\ UNCHANGED actor
    /\ \/ "ask" \in Moves /\ Post("outside", x, "ask", Requests[Len(asked) + 1]) /\ asked' = Append(asked, x)
       \/ \E kind \in {"stop", "drain", "kill"} \cap Moves :
            Post("outside", x, kind, "normal") /\ UNCHANGED asked

Teardown ==
    /\ "teardown" \in Moves /\ sup.phase # "stopped" /\ sup' = [sup EXCEPT !.phase = "stopped"]
    /\ actor' = [x \in Actors |-> IF Alive(actor[x]) THEN Force(actor[x], "killed", 2) ELSE actor[x]]

Move ==
    /\ budget > 0 /\ budget' = budget - 1
    /\ \/ \E x \in Actors : ((Act(x) /\ UNCHANGED asked) \/ FromOutside(x)) /\ UNCHANGED sup
       \/ /\ "shutdown" \in Moves /\ ~sup.told /\ sup' = [sup EXCEPT !.told = TRUE]
          /\ UNCHANGED <<actor, chan, asked>>
       \/ Teardown /\ UNCHANGED <<chan, asked>>

Init ==
    /\ \E ta, tb \in Traps, linked \in BOOLEAN :
        LET Ready(trap, peer) == [Unborn(trap) EXCEPT !.phase = "running", !.started = TRUE,
                                                      !.links = IF linked THEN {peer} ELSE {}] IN
        actor = [x \in Actors |->
            CASE x = "a2" -> Unborn(ta)
              [] x = "a" -> IF Warm THEN [Ready(ta, "b") EXCEPT !.watchers = {"b"}]
                            ELSE [Unborn(ta) EXCEPT !.phase = "starting", !.code = "on_start"]
              [] x = "b" -> IF Warm THEN [Ready(tb, "a") EXCEPT !.watching = {"a"}] ELSE Unborn(tb)]
    /\ sup = [phase |-> IF Warm THEN "running" ELSE "starting", told |-> FALSE, sent |-> {},
              knows |-> IF Warm THEN {<<"started", "a">>, <<"started", "b">>} ELSE {}]
    /\ chan = [from \in Nodes |-> [to \in Actors \cup {"sup"} |-> <<>>]]
    /\ budget = Budget /\ asked = <<>>

\* No move is ever owed, and the actors' code is cooperative: it returns in the end.
Spec == Init /\ [][Runtime \/ Move]_vars /\ WF_vars(Runtime)

--------------------------------------------------------------------------------
(* Safety. *)

Quiet(x, y) == chan[x][y] = <<>> /\ chan[y][x] = <<>> /\ actor[x].held = <<>> /\ actor[y].held = <<>>

OneReason ==
    \A x \in Actors :
        /\ \A y \in Actors : \A h \in actor[y].heard : h.from = x => h.value \in {actor[x].reason, "noproc"}
        /\ \A answer \in Range(actor[x].answers) : answer[2] \in {actor[x].reason, "noproc", "ok"}

AnsweredOnce ==
    \A i \in DOMAIN asked :
        LET r == actor[asked[i]]
            count == Cardinality({n \in DOMAIN r.answers : r.answers[n][1] = Requests[i]}) IN
        count <= 1 /\ (Dead(r) /\ chan["outside"][asked[i]] = <<>> => count = 1)

NoTurnAfterExit ==
    [][\A x \in Actors : actor[x].code = "none" /\ actor'[x].code = "turn" => actor[x].reason = "none"]_vars

OnStopAtMostOnce == \A x \in Actors : actor[x].stops <= 1
OnStopAsX2 == \A x \in Actors : Dead(actor[x]) => (actor[x].stops = 0 <=> actor[x].cutShort)
KillIsFinal == \A x \in Actors : actor[x].killed => actor[x].reason = "killed"
StartIsUndisturbed == \A x \in Actors : actor[x].code = "on_start" => actor[x].reason \in {"none", "killed"}

NoProcExactlyWhenLate ==
    \A x \in Actors :
        /\ \A a \in Range(actor[x].answers) : a[2] = "noproc" <=> <<"ask", a[1]>> \in actor[x].late
        /\ \A h \in actor[x].heard : h.value = "noproc" /\ actor[h.from].reason # "noproc"
                                     => <<h.edge, x>> \in actor[h.from].late
        /\ \A p \in Actors : Alive(actor[x]) /\ Quiet(x, p) =>
            /\ <<"link", x>> \in actor[p].late => p \notin actor[x].links
            /\ <<"monitor", x>> \in actor[p].late => p \notin actor[x].watching

Fences ==
    [][\A x \in Actors : \A h \in actor'[x].heard \ actor[x].heard : <<h.edge, h.from>> \notin actor[x].fenced]_vars

LinksAgree ==
    \A x, p \in Actors :
        Alive(actor[x]) /\ Alive(actor[p]) /\ Quiet(x, p) /\ p \in actor[x].links => x \in actor[p].links

NoticesComeLast ==
    \A x \in Actors : \A h \in actor[x].heard :
        /\ \A s \in Range(chan[h.from][x]) : s.kind \notin {"tell", "exit"}
        /\ <<h.edge, x>> \notin actor[h.from].late => actor[h.from].released

ParentNeverInHook == \A x \in Actors : "sup" \notin actor[x].hooked
NoOverlap == actor["a2"].phase # "unborn" => actor["a"].phase = "settled"
NoRestartOutOfTurn == [][actor["a2"].phase = "unborn" /\ actor'["a2"].phase # "unborn" => sup.phase = "running"]_vars

(* Liveness. Every behaviour comes to rest, so "leads to" can be said of its end. *)

MonitorsFire == <>[](\A x \in Actors : \A p \in actor[x].watching : ~Dead(actor[p]))
LinksFire == <>[](\A x \in Actors : Alive(actor[x]) => \A p \in actor[x].links : ~Dead(actor[p]))
PermanentIsReplaced == <>[](sup.phase = "running" /\ Dead(actor["a"]) => actor["a2"].phase # "unborn")
ShutdownEnds == <>[](sup.told => \A x \in Actors : actor[x].phase \in {"unborn", "settled"})
================================================================================
