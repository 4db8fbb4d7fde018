"""Which files a Hugging Face dataset's subset and split mean.

`datasets` resolves the patterns, and our readers read the files, so that any row can be addressed. Its
loader is not used: that writes to a cache and asks the hub about its Parquet copy, which can be partial.
"""

import glob
import json
import posixpath
import re
from collections.abc import Collection
from functools import partial
from typing import Any

import pyarrow as pa

from omni_batch.config.schema import SourceConfig
from omni_batch.errors import JobError, suggest
from omni_batch.sources.listing import Listing, Place, list_named
from omni_batch.sources.storage import retrying

HUB_ID = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)")
# A card's loader options that change nothing in the rows that we read. Any other would be misread.
HARMLESS_OPTIONS = {
    *("data_files", "data_dir", "default", "features", "description", "version"),
    *("sep", "delimiter", "drop_labels", "batch_size", "chunksize"),
}


def pin_commit(repo: str, config: SourceConfig, known: dict[str, Any] | None) -> dict[str, Any]:
    """The commit that the job's revision means: the one it meant before, if it was resolved before."""
    asked = {"repo": repo, "revision": config.revision}
    if known and asked.items() <= known.items():
        return known
    from huggingface_hub import HfApi, errors

    options = {key: value for key, value in config.storage_options.items() if key in ("endpoint", "token")}

    def ask() -> str | None:
        try:
            return HfApi(**options).dataset_info(repo, revision=config.revision, timeout=30).sha
        except errors.RevisionNotFoundError:
            raise JobError(f"source.revision: the dataset {repo} has no {config.revision!r}.") from None
        except errors.RepositoryNotFoundError, errors.HFValidationError:
            raise JobError(
                f"source.path: {repo} is neither a local path nor a hub dataset that you can read. "
                "For a private or gated one, set HF_TOKEN."
            ) from None
        except errors.OfflineModeIsEnabled:
            raise JobError(f"source.path: {repo} is no local path, and HF_HUB_OFFLINE is set.") from None

    return asked | {"commit": retrying(ask, f"{repo} (no local path, so taken for a hub dataset)")}


def list_saved(folder: Place, split: str | None) -> Listing | None:
    """The files of a folder that `save_to_disk` wrote; None for any other folder."""
    if splits := _json_field(folder / "dataset_dict.json", "splits"):
        part = choose("split", split, splits, "train")
        shards = _json_field(folder / part / "state.json", "_data_files")
        if shards is None:
            raise JobError(f"source.path: {(folder / part).url} lacks the state.json of a saved dataset.")
    elif (shards := _json_field(folder / "state.json", "_data_files")) is not None:
        part = ""
        if split is not None:
            choose("split", split, [_json_field(folder / "state.json", "_split") or "train"], None)
    else:
        return None
    return list_named(folder, [posixpath.join(part, shard["filename"]) for shard in shards])


def has_card(folder: Place) -> bool:
    """Whether a README's header says which files are the data, or what their columns are."""
    header = re.match(r"\s*---\s*\n(.*?)\n---", (folder / "README.md").text() or "", re.DOTALL)
    return bool(header and re.search(r"^(configs|dataset_info):", header[1], re.MULTILINE))


def list_dataset(folder: Place, config: SourceConfig) -> tuple[Listing, pa.Schema | None]:
    """The files of the job's subset and split, and the columns that the card declares."""
    import yaml
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        card = DatasetCard((folder / "README.md").text() or "---\n{}\n---\n").data
        subsets = MetadataConfigs.from_dataset_card_data(card) or MetadataConfigs({"default": {}})
        infos = DatasetInfosDict.from_dataset_card_data(card)
        default = subsets.get_default_config_name()
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise JobError(f"source.path: cannot read the dataset card in {folder.url}: {error}") from None
    subset = choose("subset", config.subset, subsets, default)
    options = subsets[subset]
    if unsupported := sorted(options.keys() - HARMLESS_OPTIONS):
        raise JobError(
            f"source.path: the dataset's card sets the loader options {unsupported}, which are not applied "
            "here. Name the files instead, or load the dataset and pass it as source.data."
        )
    resolve = partial(_resolve_files, folder, options, config)
    names = resolve() if folder.is_local else retrying(resolve, folder.url)
    features = options.get("features") or (infos[subset].features if subset in infos else None)
    return list_named(folder, names), features.arrow_schema if features else None


def choose(key: str, given: str | None, available: Collection[str], default: str | None) -> str:
    """The subset or split to read: the given one, the default or the only one."""
    names = list(available)
    if given is None:
        if default in names or len(names) == 1:
            return default if default in names else names[0]
        raise JobError(f"source.{key}: choose one of {', '.join(names)}.")
    if given not in names:
        raise JobError(
            f"source.{key}: there is no {given!r}, only {', '.join(names)}.{suggest(given, names)}"
        )
    return given


def _resolve_files(folder: Place, options: dict[str, Any], config: SourceConfig) -> list[str]:
    from datasets import DownloadConfig
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    protocol = "file" if folder.is_local else folder.url.partition("://")[0]
    download = DownloadConfig(storage_options={protocol: config.storage_options})
    base = posixpath.join(folder.url, _inside(options.get("data_dir") or "")).rstrip("/")
    try:
        if options.get("data_files"):
            patterns = sanitize_patterns(options["data_files"])
        else:
            patterns = get_data_patterns(base, download)
    except FileNotFoundError:
        raise JobError(f"source.path: {folder.url} holds no data files.") from None
    splits = {str(split): listed for split, listed in patterns.items()}
    urls: list[str] = []
    for pattern in splits[choose("split", config.split, splits, "train")]:
        try:
            urls += sorted(resolve_pattern(_inside(pattern), base, download_config=download))
        except FileNotFoundError:
            if not glob.has_magic(pattern):
                raise JobError(f"source.path: the dataset's file {pattern} is missing.") from None
    paths = (folder.fs._strip_protocol(url) for url in urls)
    return list(dict.fromkeys(posixpath.relpath(path, folder.path) for path in paths))


def _inside(path: str) -> str:
    if path.startswith(("/", "~")) or ":" in path or ".." in path.split("/"):
        raise JobError(f"source.path: the dataset's card names {path!r}, which lies outside the dataset.")
    return path.removeprefix("./")


def _json_field(file: Place, key: str) -> Any:
    try:
        return json.loads(file.text() or "{}").get(key)
    except ValueError, AttributeError:
        return None  # a file of the user's that only shares the name
