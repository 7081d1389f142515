"""Shows the progress of a task's `runtime.map` on stderr."""

import sys

from depute.protocol.delegation import Progress
from depute_cli.terminal import print_message

_BAR_WIDTH = 20


def format_progress(progress: Progress) -> str:
    """Return a bar and the counts, such as `[#####---------------] 250 of 1,000, 3 failed`."""
    failed = f", {progress.failed:,} failed" if progress.failed else ""
    return f"[{'#' * _count_filled(progress):-<{_BAR_WIDTH}}] {progress.done:,} of {progress.total:,}{failed}"


def _count_filled(progress: Progress) -> int:
    return min(_BAR_WIDTH * progress.done // max(progress.total, 1), _BAR_WIDTH)


class ProgressBar:
    """Redraws one line of a terminal. Any other stream gets a line each time that the bar changes its length."""

    def __init__(self) -> None:
        self._shown: Progress | None = None
        self._is_line_open = False

    def show_progress(self, progress: Progress | None) -> None:
        """Print `progress`, unless it is None or already shown."""
        if progress is None or progress == self._shown:
            return
        if sys.stderr.isatty():
            sys.stderr.write("\r\x1b[K")
            print_message(format_progress(progress), style="bright_black", end="")
            self._is_line_open = True
        elif self._shown is None or _count_filled(progress) != _count_filled(self._shown):
            print_message(format_progress(progress))
        self._shown = progress

    def end_line(self) -> None:
        """Move the cursor below the bar, so that other output does not join it."""
        if self._is_line_open:
            print_message()
            self._is_line_open = False
