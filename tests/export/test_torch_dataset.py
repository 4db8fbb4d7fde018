from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import omni_batch
from tests.jobs import planned, work

FAILING = {0, 7, *range(10, 20)}
GOOD = [row for row in range(37) if row not in FAILING]


@pytest.fixture(scope="module", params=["parquet", "arrow"])
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    work(planned(root, 37, output={"format": request.param}), failing=FAILING)
    return root / "out"


def ids(examples):
    return [int(example["id"]) for example in examples]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 3), (7, 5)])
def test_each_good_row_goes_to_one_worker_of_one_rank(folder, monkeypatch, seed, ranks, workers):
    found = []
    for rank in range(ranks):
        dataset, before = omni_batch.torch_dataset(folder, seed=seed, rank=rank, world_size=ranks), len(found)
        for worker in range(workers):
            info = SimpleNamespace(id=worker, num_workers=workers)
            monkeypatch.setattr("omni_batch.export.torch_dataset.get_worker_info", lambda info=info: info)
            found += ids(dataset)
        assert len(found) - before == len(dataset)
    assert sorted(found) == GOOD and (found == GOOD) == (seed is None)


def test_ranks_can_be_made_even_and_epochs_differ(folder):
    datasets = [
        omni_batch.torch_dataset(folder, seed=0, drop_last=True, rank=n, world_size=2) for n in (0, 1)
    ]
    assert [len(ids(each)) for each in datasets] == [12, 12]
    first = ids(datasets[0])
    datasets[0].set_epoch(1)
    assert first != ids(datasets[0])


def test_through_a_loaders_processes(folder):
    dataset = omni_batch.torch_dataset(folder, ["id", "vector", "generation"])
    batches = list(DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=dataset.collate))
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == GOOD
    assert batches[0]["vector"].equal(torch.tensor([[n, 0] for n in GOOD[:4]], dtype=torch.float16))
    assert batches[0]["generation"] == [f"{n}.0" for n in GOOD[:4]]


def test_a_wrong_column_or_folder_is_named(folder, tmp_path):
    with pytest.raises(omni_batch.JobError, match="Did you mean 'vector'"):
        omni_batch.torch_dataset(folder, ["vectors"])
    with pytest.raises(omni_batch.JobError, match="not an output folder"):
        omni_batch.torch_dataset(tmp_path)
