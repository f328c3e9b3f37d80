"""The `eagerly` pytest marker, under which each task runs pytest's own protocol for the test.

The parent is the pytest process that the user started, or an xdist worker. It collects and reports a marked test as
usual, but `parent` replaces the test's setup and call: it sets up only the parent fixtures (`fixtures`), and then
starts a process for each task. Each task starts a pytest session of its own with the parent's command line
(`task_session`), collects the test's file and runs that one test. No test code is pickled.

While the test runs, each task sends notices (`protocol`) to the parent's `monitor`. A failure is sent at once and not
after the teardown, because a teardown that waits for the other tasks may never end. A task that enters a debugger
borrows the parent's terminal (`terminal`).

With `pool=True`, a task keeps its session from one test to the next. The parent tells it when a class, a module, a
package or the session ends, so fixtures of those scopes live exactly as long as they would in one process.
"""
