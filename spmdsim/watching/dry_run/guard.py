"""All that keeps a dry run from changing a file. It starts before the script does, and so does not import jax."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from spmdsim.watching.dry_run import checkpoints, files, sandbox, savers
from spmdsim.watching.dry_run.overlay import Overlay
from spmdsim.watching.patches import Patches


@contextlib.contextmanager
def guarding_files(for_good: bool = False) -> Iterator[Overlay]:
    """`for_good` also has the kernel bind this thread, which cannot be undone."""
    overlay = Overlay()
    with Patches() as patches:
        patches.callback(overlay.discard)
        if not (for_good and sandbox.bind_this_thread(overlay.scratch)):
            sandbox.refuse_what_can_be_seen(patches, overlay)
        files.cover(patches, overlay)
        savers.hold_back(patches, overlay)
        checkpoints.hold_back(patches, overlay)
        yield overlay
