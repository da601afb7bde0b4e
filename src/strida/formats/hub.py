"""Addresses on the Hugging Face hub, and the cache in which its client keeps the files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from types import ModuleType
from urllib.parse import unquote

from strida.errors import ModelError, UnsupportedError, how_to_install

SCHEME = "hf://"
_ADDRESS = re.compile(
    SCHEME + r"(?:(?P<type>model|dataset|space)s/)?+(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>[^/].*)?)?"
)


def download(address: str) -> tuple[Path, Callable[[str], Path]]:
    """The file in the cache, and a function that fetches a neighbour from the same commit."""
    if not (parts := _ADDRESS.fullmatch(address)) or not parts["file"]:
        raise ModelError(f"{address} is not of the form hf://[datasets/|spaces/]owner/repo[@revision]/file")
    member = PurePosixPath(parts["file"])
    path = _fetch(parts, member, parts["revision"] and unquote(parts["revision"]))
    commit = path.parents[len(member.parts) - 1].name  # a branch may move on between two downloads
    return path, lambda name: _fetch(parts, member.parent / name, commit)


def download_folder(address: str, patterns: Iterable[str]) -> tuple[Path, Callable[[str], Path]]:
    """The folder in the cache with its files that match, and a function that fetches another from the same commit."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise ModelError(f"{address} is not of the form hf://owner/repo[@revision][/folder]")
    member = PurePosixPath(parts["file"] or "")
    with _client(parts["repo"]) as client:
        snapshot = Path(
            client.snapshot_download(
                parts["repo"],
                repo_type=parts["type"],
                revision=parts["revision"] and unquote(parts["revision"]),
                allow_patterns=[str(member / pattern) for pattern in patterns],
            )
        )
    return snapshot / member, lambda name: _fetch(parts, member / name, snapshot.name)


def _fetch(parts: re.Match[str], file: PurePosixPath, revision: str | None) -> Path:
    with _client(f"{file} from {parts['repo']}") as client:
        return Path(client.hf_hub_download(parts["repo"], str(file), repo_type=parts["type"], revision=revision))


@contextmanager
def _client(wanted: str) -> Iterator[ModuleType]:
    try:
        import huggingface_hub
    except ImportError as error:
        raise UnsupportedError(f"hf:// addresses need huggingface_hub; {how_to_install('hub')}") from error
    try:
        yield huggingface_hub
    except Exception as error:  # the hub client raises HTTP, OS and validation errors with no common base
        raise ModelError(f"cannot fetch {wanted}: {' '.join(str(error).split())}") from error


def is_blob_of(folder: Path, file: Path) -> bool:
    """Whether `folder` is in a snapshot, and the resolved `file` is where that snapshot's cache stores content.

    A snapshot holds only links: to its repository's `blobs`, and from there to those that all repositories share.
    """
    repos = [
        above.parent
        for above in folder.resolve().parents
        if above.name == "snapshots" and above.parent.name.startswith(("models--", "datasets--", "spaces--"))
    ]
    return any(file.is_relative_to(root / "blobs") for repo in repos for root in (repo, repo.parent))
