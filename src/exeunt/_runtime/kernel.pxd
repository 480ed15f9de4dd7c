# The C types of kernel.py. Cython reads this beside it; the interpreter never does.
#
# A `readonly` field cannot be assigned from Python, so the compiled build enforces that only the
# kernel writes it. A variable that touches a private field must be typed in `cython.locals`, or
# it fails only when compiled.

import cython

# The C forms of base/primitives.py.

cdef extern from *:
    """
    static double exeunt_clock(void) {
    #if PY_VERSION_HEX >= 0x030D0000
        PyTime_t now;
        PyTime_PerfCounterRaw(&now);
        return now * 1e-9;
    #else
        return _PyTime_GetPerfCounter() * 1e-9;
    #endif
    }

    static PyObject *exeunt_handled_exception(void) {
        PyObject *error = PyErr_GetHandledException();
        return error ? error : Py_NewRef(Py_None);
    }

    static PyObject *exeunt_send_none(PyObject *coroutine, PyObject *returned) {
        PyObject *value;
        if (PyIter_Send(coroutine, Py_None, &value) != PYGEN_RETURN) return value;
        int failed = PyList_Append(returned, value);
        Py_DECREF(value);
        return failed ? NULL : Py_NewRef(Py_None);
    }

    static int exeunt_stack_is_deeper(int frames) {
        PyThreadState *state = PyThreadState_Get();
    #if PY_VERSION_HEX >= 0x030C0000
        return state->py_recursion_limit - state->py_recursion_remaining > frames;
    #else
        return state->recursion_limit - state->recursion_remaining > frames;
    #endif
    }

    static PyObject *exeunt_allocate(PyObject *cls) {
        PyObject *no_arguments = PyTuple_New(0);
        PyObject *made = ((PyTypeObject *)cls)->tp_new((PyTypeObject *)cls, no_arguments, NULL);
        Py_DECREF(no_arguments);
        return made;
    }

    static PyObject *exeunt_value_of(PyObject *variable) {  /* which must have a default */
        PyObject *value;
        return PyContextVar_Get(variable, NULL, &value) ? NULL : value;
    }
    """
    ctypedef bint flag "char"  # a bool in one byte, since there may be millions of cells
    object allocate "exeunt_allocate"(object cls)
    object value_of "exeunt_value_of"(object variable)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1
    bint stack_is_deeper "exeunt_stack_is_deeper"(int frames)
    double clock "exeunt_clock"()
    long long thread_id "(long long)PyThread_get_thread_ident"()
    object handled_exception "exeunt_handled_exception"()
    object send_none "exeunt_send_none"(object coroutine, list returned)

cdef int _BATCH, _MOST_NESTED, _MOST_FRAMES
cdef frozenset _DATA
cdef bint _UNCANCEL_WITHDRAWS

cdef class BaseCell
cdef class BaseNode
cdef class BaseRequest
cdef class Runner

ctypedef object (*Step)(BaseCell, double)

cdef inline object run_in(object context, Step step, BaseCell cell, double until):
    PyContext_Enter(context)
    try:
        return step(cell, until)
    finally:
        PyContext_Exit(context)


@cython.final
cdef class Handler:
    cdef readonly object name, invoke, raises, carried, mode
    cdef readonly bint is_async, is_ordinary, carries
    cdef object _tokens


cdef class BaseRecipient:
    cdef public BaseCell _target
    cdef public object _timeout


cdef class Later:
    pass


@cython.final
cdef class Failed:
    cdef readonly object error


cdef class BaseReply(Later):
    cdef readonly BaseNode _node
    cdef readonly list _outcome, _waiters
    cdef public object _alarm, _drivers


cdef class BaseRequest(BaseReply):
    cdef BaseCell _fast_target
    cdef readonly object name, timeout
    cdef readonly bint is_send
    cdef public BaseCell caller
    cdef public object target, stage, expires, withdraw


cdef class BaseCell:
    cdef readonly BaseNode node
    cdef readonly dict handlers, pending
    cdef readonly tuple first
    cdef readonly list held
    cdef readonly Runner runner
    cdef readonly Handler turn
    cdef readonly BaseRequest request
    cdef readonly object actor, context, mailbox, life
    cdef readonly long long number, fast_thread
    cdef readonly flag queued, busy, timed, serving, dead


@cython.final
cdef class Runner:
    cdef BaseCell _cell
    cdef list _returned
    cdef object _context, _parking, _cancellation, _thrown
    cdef readonly object task, coroutine, since, awaited, waiting_on
    cdef readonly bint in_task, is_ready


cdef class BaseNode:
    cdef readonly object loop, actor_context, context, request_class, simulation
    cdef readonly object ready, alarms, deadlines, inbox
    cdef readonly BaseCell current
    cdef readonly list unclocked
    cdef readonly long long thread
    cdef readonly int depth
    cdef readonly double slice, until, last_overrun
    cdef readonly bint armed, resting, is_closed
    cdef bint _woken, _urgent


cdef _fill_request(BaseRequest request, BaseNode node, target, BaseCell fast_target, name, timeout)
cdef bint _answer(BaseReply reply, outcome) except -1
cdef _wake_waiters(BaseReply reply)
cdef bint _answer_now(BaseRequest request) except -1
cdef bint _is_plain_wait(BaseRequest request) except -1
cdef bint _may_go_on(BaseCell waiter) except -1

cdef _push(BaseCell cell, tuple message)
cdef _make_ready(BaseCell cell)
cdef _shelve_request(BaseCell cell)

@cython.locals(left=int, message=tuple)
cdef _step(BaseCell cell, double until)
cdef _recover(BaseCell cell, error)
@cython.locals(handler=Handler, args=tuple, request=BaseRequest, hooked=bint, runner=Runner)
cdef bint _begin_turn(BaseCell cell, tuple message) except -1
cdef bint _is_coroutine(result) except -1
cdef bint _begin_async_turn(BaseCell cell, coroutine) except -1
@cython.locals(handler=Handler, request=BaseRequest)
cdef _end_turn(BaseCell cell, result, error)

cdef bint _waits_for_task(BaseCell cell) except -1
cdef Runner _wake_task(BaseCell cell)
cdef _unpark(Runner runner)
@cython.locals(tasks=dict)
cdef _swap_task(loop, task)
@cython.locals(until=double)
cdef _go_on(Runner runner)
cdef bint _resume_turn(Runner runner) except -1
cdef _take_cancellation(Runner runner)
cdef bint _step_coroutine(Runner runner, thrown) except -1
cdef _suspend(Runner runner, awaited)
cdef _refusal(awaited, task, loop)

cdef _arm(BaseNode node)
cdef bint _has_time(BaseNode node) except -1
@cython.locals(cell=BaseCell, until=double)
cdef _take_steps(BaseNode node)
@cython.locals(until=double, outer=BaseCell, waiter=Runner)
cdef bint _run_now(BaseNode node, BaseCell cell, BaseReply reply) except -1
cdef bint _is_current(Runner runner) except -1
cdef _overran(BaseNode node, BaseCell cell, double until)
@cython.locals(request=BaseRequest)
cdef _start_clocks(BaseNode node)
cdef _post(BaseNode node, function, tuple args)
cdef _wake_loop(BaseNode node)
cdef bint _run_posted(BaseNode node) except -1
