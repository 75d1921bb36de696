"""What transformers once said about a model, cached, since importing it takes seconds."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from objdet.errors import ObjdetError
from objdet.files.atomic import replacing
from objdet.files.cache import cache_dir
from objdet.files.digests import code_digest

_CODE = "models", "nn", "specs", "checkpoints/origins/transformers"


class Memo:
    """One JSON value for a `subject`, until transformers or objdet changes.

    A cache that cannot be read or written only costs time.
    """

    def __init__(self, *subject: object) -> None:
        self.path = None
        # A frozen build may not know its packages' versions, which is an ImportError.
        with suppress(ImportError, ObjdetError):
            identity = repr([*subject, version("transformers"), code_digest(*_CODE)])
            name = hashlib.sha256(identity.encode()).hexdigest()[:24]
            self.path = cache_dir() / "transformers" / f"{name}.json"

    def read(self) -> Any:
        with suppress(OSError, ValueError):
            return self.path and json.loads(self.path.read_bytes())
        return None

    def write(self, value: object) -> None:
        if self.path:
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self.path, sync=False) as draft:
                    draft.write_text(json.dumps(value))
