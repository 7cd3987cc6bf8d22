"""One progress bar for terminals and notebooks."""

from typing import Any

from tqdm.auto import tqdm


def progress(total: int, task: str, unit: str = "photos") -> Any:
    """A bar that shows only after a second, and leaves nothing behind in a saved notebook."""
    quiet_in_logs = None  # tqdm's way to say: only on a terminal or in a notebook
    return tqdm(
        total=total, desc=task, unit=f" {unit}", delay=1, leave=False, disable=quiet_in_logs
    )
