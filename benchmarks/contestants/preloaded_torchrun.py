"""torchrun, after it has imported what DDP needs. With `--start-method fork`, its ranks then import nothing."""

import torch._dynamo  # noqa: F401
from torch.distributed.run import main

main()
