import multiprocessing
import subprocess
import sys
from pathlib import Path

from omni_batch.worker.cleanup import end_group

HOLDER = """
import multiprocessing, time
from multiprocessing.shared_memory import SharedMemory
lock, memory = multiprocessing.get_context("spawn").Lock(), SharedMemory(create=True, size=8)
print("sem." + lock._semlock.name[1:], memory.name, flush=True)
time.sleep(600)
"""


def test_a_groups_shared_memory_and_semaphores_go_with_it_and_no_others(tmp_path):
    own = multiprocessing.get_context("spawn").Lock()
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as holder:
        files = [Path("/dev/shm", name) for name in holder.stdout.readline().split()]
        existed = [file.exists() for file in files]
        end_group(holder.pid, str(tmp_path))
    assert existed == [True, True] and holder.returncode == -9
    assert not any(file.exists() for file in files) and not tmp_path.exists()
    assert Path("/dev/shm", "sem." + own._semlock.name[1:]).exists()
