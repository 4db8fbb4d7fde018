"""The real worker, with a record of what it does and the faults that WATCHED_FAULT names.

vLLM's spawned processes import this module too. WATCHED_FOLDER takes the record.
"""

import json
import os
import signal
from pathlib import Path

from omni_batch.worker.main import main

FOLDER, FAULT = Path(os.environ["WATCHED_FOLDER"]), os.environ.get("WATCHED_FAULT")


def record(kind, value):
    with open(FOLDER / kind, "a") as file:
        print(json.dumps(value), file=file)


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args), original(*args, **kwargs))[1])


def order(name):
    """Whether a test has asked for this, which is then done once."""
    return (FOLDER / name).exists() and not (FOLDER / name).unlink()


def watch():
    from vllm.multimodal.cache.lru import LruKeyReplicatedReceiverCache as Receiver

    from omni_batch.engine.capture import Capture
    from omni_batch.engine.internals import WorkerHooks
    from omni_batch.engine.outputs import Outputs

    def on_load(hooks):
        config = hooks.vllm_config
        layout = {
            "v2": "vllm.v1.worker.gpu.model_runner"
            in [k.__module__ for k in type(hooks.model_runner).__mro__],
            "executor": config.parallel_config.distributed_executor_backend,
            "async": config.scheduler_config.async_scheduling,
            "spawned": __name__ == "__mp_main__",
        }
        record("layout", layout)

    def on_step(hooks, scheduled):
        if scheduled.finished_req_ids and order("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if scheduled.total_num_scheduled_tokens and order("terminate"):  # vLLM aborts what is in flight
            os.kill(os.getpid(), signal.SIGTERM)

    def on_item(cache, item, name):
        if item is None and order("lose_media"):
            cache.clear_cache()
        record("received", [name, item is not None])

    def on_states(capture, batch, layers):
        import torch

        if FAULT == "partial_sums":
            layers[0] = layers[0] * (1 + torch.distributed.get_rank())
        if FAULT == "shifted_states":
            layers[0] = layers[0].roll(1, 0)

    def on_columns(*_):
        if order("fail_columns"):
            raise IndexError("a parser tripped")

    before(WorkerHooks, "load_model", on_load)
    before(WorkerHooks, "execute_model", on_step)
    before(Receiver, "get_and_update_item", on_item)
    before(Capture, "record_states", on_states)
    before(Outputs, "answer", on_columns)


def load_engine(launch, renderer):
    from omni_batch.engine.engine import Engine

    watch()
    return Engine(launch, renderer)


if __name__ == "__main__":
    main(load_engine)
else:
    watch()
