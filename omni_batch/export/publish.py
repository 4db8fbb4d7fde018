"""Upload a complete output to a dataset repository on the hub."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from omni_batch.config import OutputConfig
from omni_batch.errors import RunError
from omni_batch.io.folder import Folder
from omni_batch.plan import Plan
from omni_batch.secrets import redact
from omni_batch.store.layout import CARD, DATA, DERIVED, PART_NAME, REPORT, SUMMARY

if TYPE_CHECKING:
    from huggingface_hub import HfApi

# How much of a remote output is on the local disk at a time.
STAGED_BYTES = 4 << 30


def publish(plan: Plan) -> None:
    """Does nothing unless `output.hub_repo` is set and summary.json says that the job is complete."""
    output, folder = plan.job.output, plan.folder
    if output.hub_repo is None or json.loads(folder.read(SUMMARY))["status"] != "complete":
        return
    from huggingface_hub import HfApi  # slow to import

    try:
        _upload(HfApi(), output.hub_repo, output, folder)
    except Exception as error:  # the hub's, its HTTP client's, its validators' or Xet's
        cause = " ".join(str(error).split())[:600].rstrip(".")
        message = (
            f"output.hub_repo: cannot upload to {output.hub_repo}: {cause}.\n"
            f"The output is complete in {folder}. Running the job again retries only the upload."
        )
        raise RunError(redact(message, plan.job)) from None


def _upload(api: HfApi, name: str, output: OutputConfig, folder: Folder) -> None:
    repo = api.create_repo(name, repo_type="dataset", private=output.hub_private, exist_ok=True).repo_id
    is_private = api.dataset_info(repo).private
    if output.hub_private and not is_private:
        raise RunError("it is public. Name another repository, or set output.hub_private=false")
    present = api.list_repo_files(repo, repo_type="dataset")
    _refuse_other_data(present)

    parts = {path: size for part, size in folder.sizes(DATA).items() if _is_part(path := f"{DATA}/{part}")}
    # The report shows inputs that the output does not keep, so it goes to no public repository.
    others = [
        each for each in folder.entries() if each in (CARD, *DERIVED) and (is_private or each != REPORT)
    ]
    stale = {each for each in present if _is_part(each) or each in DERIVED} - {*parts, *others}
    for place, is_first in _on_disk(folder, parts, others):
        api.upload_folder(
            repo_id=repo,
            repo_type="dataset",
            folder_path=place,
            allow_patterns=[f"{DATA}/part-*.{output.format}", *others],
            delete_patterns=sorted(stale) if stale and is_first else None,  # or rows would be there twice
            commit_message="Upload outputs of omni_batch",
        )


def _refuse_other_data(present: list[str]) -> None:
    """Its card would be replaced, and its files in data/ would be read as rows of this output."""
    foreign = [name for name in present if not _is_part(name) and name not in (".gitattributes", CARD)]
    if any(map(_is_part, present)):
        foreign = [name for name in foreign if name.startswith(f"{DATA}/")]
    if foreign:
        names = ", ".join(foreign[:3])
        raise RunError(f"it holds files that omni_batch did not write ({names}). Name another repository")


def _is_part(name: str) -> bool:
    directory, _, file = name.partition("/")
    return directory == DATA and PART_NAME.fullmatch(file) is not None


def _on_disk(folder: Folder, parts: dict[str, int], others: list[str]) -> Iterator[tuple[Path, bool]]:
    """Local folders that hold the files between them, and whether each is the first. The card comes last."""
    if folder.local_path:
        yield folder.local_path, True
        return
    batches: list[list[str]] = [[]]
    staged = 0
    for name, size in parts.items():
        if staged and staged + size > STAGED_BYTES:
            batches.append([])
            staged = 0
        batches[-1].append(name)
        staged += size
    batches[-1] += others
    for batch in batches:
        with tempfile.TemporaryDirectory(prefix="omni_batch-") as scratch:
            Path(scratch, DATA).mkdir()
            for name in batch:
                Path(scratch, name).write_bytes(folder.read(name))
            yield Path(scratch), batch is batches[0]
