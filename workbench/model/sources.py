"""From the name of a model to a folder on this machine, downloading only the files that are asked for."""

import re
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError
from workbench.base.files import naming_a_full_disk, user_path
from workbench.base.progress import bar_class

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_PART = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"(?P<repository>{_PART}(/{_PART})?)(?P<subfolder>(/{_PART})*)(@(?P<revision>\w[\w./-]*))?")
_NO_HUB = "the Hugging Face hub cannot be reached. Check the connection, or give a local copy."
_HUB_ERRORS = {
    "GatedRepoError": "on the hub it is gated. Accept its licence there, and run `hf auth login`.",
    "RepositoryNotFoundError": "the hub has no such model. Check the name, or for a private one run `hf auth login`.",
    "RevisionNotFoundError": "the hub has no such revision of it. After the @, give a branch, a tag or a commit.",
    "RemoteEntryNotFoundError": "on the hub it has no config.json. If it is in Meta's layout, download it first.",
    "HfHubHTTPError": "the hub did not provide it. Check the name and your access, or give a local copy.",
}


class Source:
    """A folder, or "owner/name" on the hub, which "/a/subfolder" and then "@revision" can follow.

    At first a hub's folder has only its config, or that of its adapters.
    """

    def __init__(self, name: str | Path) -> None:
        self.name, self.revision = str(name), None
        if (local := user_path(name)).is_dir():
            self.folder = local.resolve()
            self.label = self.folder.name  # reports travel, so they hold no paths
            return
        named = _HUB_NAME.fullmatch(self.name)
        if not named or local.exists() or (named["subfolder"] and Path(self.name.partition("/")[0]).exists()):
            raise UserError(f"{self.name!r} is not a folder. Give a model's folder, or a hub id such as 'owner/name'.")
        self.label, self._repository, self._prefix = self.name, named["repository"], f"{named['subfolder']}/"[1:]
        self.folder = self._from_the_hub(self._config, named["revision"]).parent
        self.revision = self.folder.parts[-1 - self._prefix.count("/")]

    def fetch(self, *patterns: str) -> None:
        if self.revision:
            self._from_the_hub(self._snapshot, [self._prefix + pattern for pattern in patterns])

    def _config(self, hub: Any, revision: str | None) -> Path:
        from huggingface_hub.errors import RemoteEntryNotFoundError

        files = [self._prefix + name for name in (CONFIG, ADAPTER_CONFIG)]
        cached = [
            each
            for each in files
            if isinstance(hub.try_to_load_from_cache(self._repository, each, revision=revision), str)
        ]
        if not cached:  # ask first, since a download would retry for half a minute
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(self._repository, files[0], revision=revision))
            except RemoteEntryNotFoundError:
                del files[0]
        return Path(hub.hf_hub_download(self._repository, (cached or files)[0], revision=revision))

    def _snapshot(self, hub: Any, patterns: list[str]) -> Path:
        options = {"revision": self.revision, "allow_patterns": patterns, "tqdm_class": bar_class(delay=1)}
        return Path(hub.snapshot_download(self._repository, **options))

    def _from_the_hub(self, download: Any, *arguments: Any) -> Path:
        import huggingface_hub as hub
        from huggingface_hub.constants import HF_HUB_CACHE

        try:
            with naming_a_full_disk(Path(HF_HUB_CACHE)):
                return download(hub, *arguments)
        except UserError:
            raise
        except Exception as error:  # the hub's client passes on its HTTP library's own kinds
            kinds = {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}
            cause = next((words for kind, words in _HUB_ERRORS.items() if kind in kinds), _NO_HUB)
            raise UserError(f"{self.name!r} is not a folder, and {cause} ({type(error).__name__})") from None
