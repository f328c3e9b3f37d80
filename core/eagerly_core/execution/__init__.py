"""Programs and tensors as they travel between a client and its tasks."""

SERVICE = "eagerly.worker.Worker"
EXECUTE = f"/{SERVICE}/Execute"
DELIVER = f"/{SERVICE}/Deliver"
