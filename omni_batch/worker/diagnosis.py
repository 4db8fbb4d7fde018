"""Why an engine died, from its log, and what the user can do about it."""

import re

from omni_batch.errors import JobError, RunError

# The last line of a traceback, behind whatever vLLM's processes and its logger put before it.
_EXCEPTION = re.compile(r"(?:^|[\])] )((?:\w+\.)*(\w*(?:Error|Exception)))(?:: (.*))?$")
# vLLM's processes report each other's deaths, after the cause and without it.
_ECHO = re.compile(r"(?i)root cause|EngineDeadError|initialization failed due to|\bWARNING\b|\bINFO\b")
_KILLED = re.compile(r"Failed core proc\(s\): .*: -9\b")
_TRANSIENT = re.compile(
    r"(?i)Connect|Timeout|timed out|HTTP|Dist\w+Error|NCCL|ZMQError|already in use|Input/output error|"
    r"Stale file handle|LocalEntryNotFound|IncompleteRead|Protocol|temporar|busy or unavailable|CAS service"
)
_ADVICE: list[tuple[str, type[Exception], str]] = [
    (
        r"driver.* too old|driver version is insufficient|unsupported display driver|unsupported toolchain",
        RunError,
        "The NVIDIA driver is older than this vLLM's CUDA needs. Update the driver.",
    ),
    (
        r"no kernel image|no NVIDIA driver|no CUDA GPUs|Failed to infer device type",
        RunError,
        "This build of vLLM found no GPU that it supports. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    ),
    (
        r"Free memory on device",
        RunError,
        "Something else is using the GPU. End it, or lower engine.gpu_memory_utilization.",
    ),
    (
        r"out of memory|MemoryError|can.?t allocate memory|available (KV cache )?memory|KV cache is needed",
        RunError,
        "The model does not fit in memory. Lower engine.max_model_len or engine.max_num_seqs, spread it "
        "with engine.tensor_parallel_size, or use a smaller or quantized model.",
    ),
    (
        r"not supported|unsupported|does not support|not compatible|NotImplementedError",
        JobError,
        "This vLLM does not support the model, or not with these engine options on this hardware.",
    ),
]


class Diagnosis:
    def __init__(self) -> None:
        self.cause: str | None = None

    def read(self, line: str) -> None:
        if _KILLED.search(line):  # so any exception in the log so far was one that it survived
            self.cause = None
        elif (found := _EXCEPTION.search(line.rstrip())) and not _ECHO.search(line):
            self.cause = ": ".join(filter(None, found.group(2, 3)))

    def failed_start(self) -> Exception | None:
        """What to raise for an engine that died while starting, or None if another try may help."""
        if self.cause is None:
            return None
        if self.cause.startswith("JobError: "):
            return JobError(self.cause.removeprefix("JobError: "))
        message = f"the engine could not start: {self.cause}"
        for pattern, kind, advice in _ADVICE:
            if re.search(pattern, self.cause, re.IGNORECASE):
                return kind(f"{message}\n{advice}")
        return None if _TRANSIENT.search(self.cause) else RunError(message)
