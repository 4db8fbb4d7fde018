import multiprocessing
import os
import time
from types import SimpleNamespace

import pytest

from omni_batch.worker import turns
from omni_batch.worker.turns import turn_to_load


def config(compiles=True, utilization=None):
    return SimpleNamespace(
        compilation_config=SimpleNamespace(mode=3 * compiles),
        cache_config=SimpleNamespace(gpu_memory_utilization=utilization),
    )


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(turns, "_compilation_key", lambda _: "key")


def loading_at_once(gpus, per_gpu, compiles=True, first_dies=False):
    """For each engine, in the order in which they begin, how many are loading when it is half done."""
    context = multiprocessing.get_context("fork")
    begun, loading, seen = context.Value("i"), context.Value("i"), context.Array("i", len(gpus))

    def load(gpu):
        os.environ.update(CUDA_VISIBLE_DEVICES=gpu, OMNI_BATCH_PER_GPU=str(per_gpu))
        with turn_to_load(config(compiles)):
            with begun.get_lock():
                place, begun.value, loading.value = begun.value, begun.value + 1, loading.value + 1
            time.sleep(0.3)
            seen[place] = loading.value
            time.sleep(0.3)
            with begun.get_lock():
                loading.value -= 1
            if first_dies and not place:
                os._exit(1)

    processes = [context.Process(target=load, args=(gpu,)) for gpu in gpus]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return list(seen)


def test_one_engine_compiles_and_later_runs_do_not_wait():
    assert loading_at_once("012", 1) == [1, 2, 2]
    assert loading_at_once("012", 1) == [3, 3, 3]


def test_another_compiles_if_the_first_dies():
    assert loading_at_once("0123", 1, first_dies=True) == [1, 1, 2, 2]


def test_engines_on_one_gpu_load_one_at_a_time():
    assert loading_at_once("0101", 2, compiles=False) == [2, 2, 2, 2]


@pytest.mark.parametrize(("per_gpu", "given", "share"), [(1, None, None), (3, None, 0.3), (2, 0.5, 0.25)])
def test_a_gpus_memory_is_divided_evenly(monkeypatch, per_gpu, given, share):
    monkeypatch.setenv("OMNI_BATCH_PER_GPU", str(per_gpu))
    with turn_to_load(own := config(utilization=given)):
        assert own.cache_config.gpu_memory_utilization == pytest.approx(share)
