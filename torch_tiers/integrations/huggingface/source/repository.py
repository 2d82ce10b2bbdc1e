"""The files of a model, in a local folder or on the hub."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from torch_tiers._base import command
from torch_tiers._base.logs import get_logger
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError, worded
from torch_tiers.integrations.huggingface.source import hub_wait
from torch_tiers.integrations.huggingface.source.file_names import matches, names_in
from torch_tiers.integrations.huggingface.source.hub_file import HubFile
from torch_tiers.storage import DiskFile, sweep

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
# What is asked for by name where the hub gives no listing.
_USUAL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
_SIGN_IN = f"run `hf auth login` or {worded('pass token=', 'set HF_TOKEN')}"
_logger = get_logger()


def one_line(error: BaseException) -> str:
    """Another library's message, fit to go inside ours."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 240 else f"{text[:240]}..."


@dataclass(frozen=True)
class Repository:
    """A local folder. `name` is what transformers calls it; files are under `subfolder`."""

    name: str
    subfolder: str

    @property
    def options(self) -> dict[str, Any]:
        """What makes transformers read these same files."""
        return {"subfolder": self.subfolder}

    @property
    def label(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    @property
    def remedy(self) -> str:
        """What to do about a file that is not there."""
        return "Check that the folder is a whole copy of the model."

    def inside(self, folder: str) -> Repository:
        return replace(self, subfolder=str(PurePosixPath(self.subfolder, folder)))

    def offline(self) -> Repository:
        """The same, with only the files that are on this machine."""
        return self

    def with_files(self, patterns: Iterable[str]) -> Repository:
        """Fetches all files that match. If those are known, a reader then needs no request."""
        return self

    def file(self, name: str) -> Path | None:
        """The file, or None where there is none. It may be a link, but `name` stays inside."""
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or set(name) & set("\\\0"):
            raise StorageError(f"{self.label} names the file {name!r}, outside its own folder.")
        try:
            return self._find(str(self.subfolder / relative))
        except OSError as error:
            raise StorageError(f"Cannot get {name} of {self.label}: {one_line(error)}.") from error

    def peek(self, name: str) -> DiskFile | HubFile | None:
        """As `file`, but open, and without a download."""
        return None if (path := self.file(name)) is None else DiskFile(path)

    def names(self) -> list[str]:
        """The files at the top and one folder down, relative to `subfolder`."""
        return names_in(Path(self.name, self.subfolder))

    def known_names(self) -> list[str]:
        """As `names`, as far as they are known without a request."""
        return self.names()

    def _find(self, name: str) -> Path | None:
        path = Path(self.name, name)
        return path if path.is_file() else None


class _Absent(StorageError):
    """The hub has no such file."""


@dataclass(frozen=True)
class _HubRepository(Repository):
    """One commit on the hub. `listing` is None where the hub gave none."""

    hub_options: dict[str, Any] = field(repr=False)
    listing: frozenset[str] | None

    @property
    def options(self) -> dict[str, Any]:
        # Whatever `force_download` asked for, `file` has fetched already.
        return {**self.hub_options, "subfolder": self.subfolder, "force_download": False}

    @property
    def remedy(self) -> str:
        if self.hub_options["local_files_only"]:
            return (
                "Only the local cache was searched: load it once with the hub in reach, or run "
                f"`hf download {self.name}`."
            )
        return "Check the name, revision, subfolder and variant."

    def offline(self) -> Repository:
        local = {"local_files_only": True, "force_download": False}
        return replace(self, hub_options=self.hub_options | local)

    def with_files(self, patterns: Iterable[str]) -> Repository:
        if self.listing is None:
            return self
        for name in self.names():
            if matches(name, patterns):
                self.file(name)
        # Without the commit, the cache would not find them.
        return self.offline() if hasattr(self.hub_options["revision"], "resolved") else self

    def peek(self, name: str) -> DiskFile | HubFile | None:
        if (path := self.offline().file(name)) is not None:
            return DiskFile(path)
        name, options = str(PurePosixPath(self.subfolder, name)), self.hub_options
        if options["local_files_only"] or (self.listing is not None and name not in self.listing):
            return None
        revision = getattr(options["revision"], "resolved", options["revision"])
        url = hub.hf_hub_url(self.name, name, revision=revision)
        guard = functools.partial(self._downloading, name)
        try:
            return HubFile(f"{self.name}/{name}", url, options.get("token"), guard)
        except _Absent:
            return None

    def names(self) -> list[str]:
        if self.listing is None:
            files = [path for name in _USUAL_FILES if (path := self.file(name))]
            return names_in(files[0].parent) if files else []
        prefix = f"{PurePosixPath(self.subfolder)}/" if self.subfolder else ""
        return sorted(name.removeprefix(prefix) for name in self.listing if name.startswith(prefix))

    def known_names(self) -> list[str]:
        if self.listing is not None:
            return self.names()
        cache = self.hub_options.get("cache_dir", hub.constants.HF_HUB_CACHE)
        folder = hub.file_download.repo_folder_name(repo_id=self.name, repo_type="model")
        commit = getattr(self.hub_options["revision"], "resolved", None)
        return names_in(Path(cache, folder, "snapshots", commit, self.subfolder)) if commit else []

    def _find(self, name: str) -> Path | None:
        if self.listing is not None and name not in self.listing:
            return None
        try:
            with self._downloading(name):
                return Path(hub.hf_hub_download(self.name, name, **self.hub_options))
        except _Absent:
            return None

    @contextmanager
    def _downloading(self, name: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise _gated(self.name) from error
        except Exception as error:
            offline = self.hub_options["local_files_only"]
            absent = (
                hub_errors.EntryNotFoundError if offline else hub_errors.RemoteEntryNotFoundError
            )
            raise (_Absent if isinstance(error, absent) else StorageError)(
                f"Cannot download {name} of {self.name}: {one_line(error)}. Try again."
            ) from error


def _gated(name: str) -> StorageError:
    return StorageError(f"{name} is gated. Ask for access on its page on the hub, then {_SIGN_IN}.")


def open_repository(source: PathLike, subfolder: str = "", **hub_options: Any) -> Repository:
    """The folder of that name if there is one, else the model on the hub."""
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
        raise StorageError(f"{source!r} is neither a folder nor the name of a model on the hub.")
    name = os.fspath(source)
    try:
        path = as_path(name)
        if path.is_dir():
            sweep(path / subfolder)
            return Repository(str(path), subfolder)
        if path.exists():
            raise StorageError(f"{path} is a file, and not GGUF. Give the folder with config.json.")
    except (OSError, RuntimeError) as error:
        raise StorageError(f"Cannot open {name}: {one_line(error)}.") from error
    try:
        hub.utils.validate_repo_id(name)
    except hub_errors.HFValidationError as error:
        raise StorageError(f"There is no folder {name!r}, and that is not a hub name.") from error
    # So a command takes its tokenizer and its weights from one commit, and asks for that once.
    given = {key: value for key, value in hub_options.items() if value is not None}
    memo, key = command.memo(), ("hub", name, subfolder, *sorted(given.items()))
    if key not in memo:
        memo[key] = _open_hub(name, subfolder, given)
    return memo[key]


def _open_hub(name: str, subfolder: str, options: dict[str, Any]) -> Repository:
    if "cache_dir" in options:
        options["cache_dir"] = str(as_path(options["cache_dir"]))
    asked = {key: options.get(key) for key in ("revision", "token")}
    offline = bool(options.get("local_files_only") or hub.is_offline_mode())
    reason, info = "offline mode is on", None
    api = hub.HfApi()

    def resolve(local: bool) -> Any:
        cache_dir = options.get("cache_dir")
        return api.resolve_revision(name, cache_dir=cache_dir, local_files_only=local, **asked)

    try:
        revision = resolve(local=True)
    except hub_errors.RevisionResolutionError:
        revision = None
    cached = _HubRepository(name, subfolder, options | {"revision": revision}, None)
    can_go_on = hub_wait.has_weights(cached.known_names()) and not options.get("force_download")
    # One request without retries tells whether the hub is there, and which files are.
    ask = functools.partial(
        api.model_info, name, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT, **asked
    )
    try:
        if not offline:
            info = hub_wait.briefly(ask, api.endpoint) if can_go_on else ask()
    except hub_errors.GatedRepoError as error:
        raise _gated(name) from error
    except hub_errors.RevisionNotFoundError as error:
        raise StorageError(f"{name} has no revision {asked['revision']!r} on the hub.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StorageError(
            f"{name} is neither a folder nor a model on the hub. Check the name; if the model is "
            f"private, {_SIGN_IN}."
        ) from error
    except hub_errors.HfHubHTTPError as error:
        # It is busy, or a mirror of files alone. Downloads retry by themselves, which takes long.
        offline = can_go_on and error.response.status_code in (429, 500, 502, 503, 504)
    # The hub's HTTP client has errors of its own, with no base in common with these.
    except Exception as error:
        offline, reason = True, f"the hub did not answer ({one_line(error)})"
        _logger.info("Only the cached files of %s are used, since %s.", name, reason)
    if offline and revision is None:
        raise StorageError(f"{name} is neither a folder nor in the local cache, and {reason}.")
    if not offline and (info is None or revision is None or revision.resolved != info.sha):
        try:
            # This also records the commit, for later loads offline.
            revision = resolve(local=False) if info else asked["revision"]
        except (hub_errors.HfHubHTTPError, hub_errors.RevisionResolutionError):
            revision = asked["revision"]  # Each download then finds the commit, and records it.
        except Exception as error:
            raise StorageError(f"Cannot find {name} on the hub: {one_line(error)}.") from error
    listing = frozenset(file.rfilename for file in info.siblings or ()) if info else None
    if offline:
        options.pop("force_download", None)
    options.update(revision=revision, local_files_only=offline)
    return _HubRepository(name, subfolder, options, listing or None)
