"""Run a function in several processes, as one test.

`run` starts a process for each task and returns the values. `MultiProcessRunner` can also kill, pause and restart
tasks, and `Pool` reuses its processes. The pytest marker `@pytest.mark.eagerly(worker=2)` is built on these, and
`parent_fixture` declares a fixture that the tasks of such a test share.

```python
import eagerly as eg

indices = eg.testing.run(lambda task: task.index, {"worker": 2})
assert indices == {"/job:worker/task:0": 0, "/job:worker/task:1": 1}
```
"""

from eagerly.multiprocess.marker.declaring import parent_fixture
from eagerly.multiprocess.pool import Pool
from eagerly.multiprocess.results import Result
from eagerly.multiprocess.runner import MultiProcessRunner, run
from eagerly.multiprocess.task import Task

__all__ = ["MultiProcessRunner", "Pool", "Result", "Task", "parent_fixture", "run"]
