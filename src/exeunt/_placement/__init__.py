"""Placements: ways to run an actor, with its children, on another thread, process or machine.

Every node runs the same runtime. A thread's actors are ordinary cells, and get their messages by
reference. A *worker* is another process, and its *host* is the process that started it. The two
exchange frames over a channel, and each has a `Proxy` for every actor that it knows of on the other
side. A proxy is a cell, so the rest of the runtime needs to know nothing of processes.

Each row imports only from those below it, annotations included:

    thread | process | ray   The placements, with the transports of the last two
    remote                   The protocol, whichever transport carries it:
        downlink | uplink      The host's end of a channel | the worker's end
        backlog                Frames that the transport has no room for yet
        watchdog               A worker's deadlines, kept in its host
        inheritance            The interpreter's settings, which a worker copies
        channel, proxy, calls  What both ends do. They name each other in annotations
        incoming | capacity    Requests that were received | what is known of a bounded mailbox
    heartbeat | limits       Pings to a node that should be ending | the size of a message
    codec | deadline         Pickling | a time limit that excuses the host's own delays
    script | frames | buffers   Code that is sent by value | the units on the wire | large data

A kill reaches a running turn in a worker in up to three stages:

1. As a frame. `remote.proxy` relays the operation, `remote.channel` makes a frame of it, and
   `remote.backlog` puts that ahead of waiting messages. `process.stream` carries it, or
   `ray.worker` and `ray.node`. The worker's `Channel.on_operation` calls `signals.send_kill`, which
   cancels the turn at its `await`.
2. As an interrupt, since a turn that blocks reads no frames. If the process would end with the
   actor anyway, `remote.watchdog` asks for one every 20 ms. `process.os_signals` sends a signal, or
   `ray.node` sets an asynchronous exception. `Uplink.interruption` lets it be raised only in the
   actor's own code.
3. By the operating system. After the grace, the watchdog has `remote.downlink` kill the process,
   through its guardian or through Ray. Every proxy of an actor in it then ends by itself.
"""
