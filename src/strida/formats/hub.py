"""Addresses on the Hugging Face hub, and the cache in which its client keeps the files."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from strida.errors import ModelError, UnsupportedError, how_to_install

SCHEME = "hf://"
_ADDRESS = re.compile(
    SCHEME + r"(?:(?P<type>model|dataset|space)s/)?+(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?/(?P<file>[^/].*)"
)


def download(address: str) -> tuple[Path, Callable[[str], Path]]:
    """The file in the cache, and a function that fetches a neighbour from the same commit."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise ModelError(f"{address} is not of the form hf://[datasets/|spaces/]owner/repo[@revision]/file")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(f"hf:// addresses need huggingface_hub; {how_to_install('hub')}") from error

    def fetch(file: PurePosixPath, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(parts["repo"], str(file), repo_type=parts["type"], revision=revision))
        except Exception as error:  # the hub client raises HTTP, OS and validation errors with no common base
            raise ModelError(f"cannot fetch {file} from {parts['repo']}: {' '.join(str(error).split())}") from error

    member = PurePosixPath(parts["file"])
    path = fetch(member, parts["revision"] and unquote(parts["revision"]))
    commit = path.parents[len(member.parts) - 1].name  # a branch may move on between two downloads
    return path, lambda name: fetch(member.parent / name, commit)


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
