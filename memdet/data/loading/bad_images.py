"""Images that passed the checks, and can no longer be read when a run comes to them."""

import logging

from memdet.data.images.reading import ImageError
from memdet.errors import DataError

logger = logging.getLogger(__name__)

NAMED_AT_MOST = 10


class BadImages:
    """Skips and counts such images if `dataloader.dataset.skip_bad_images` is set, and otherwise stops the run."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.errors: dict[str, ImageError] = {}  # by file

    def meet(self, error: ImageError) -> None:
        """Note that an image cannot be read. Raise unless it may be skipped."""
        if not self.skip:
            raise DataError(
                f"{error} It was sound when the run began. Put it back, or set "
                "dataloader.dataset.skip_bad_images=True, and go on with --resume."
            ) from None
        if error.path in self.errors:
            return
        self.errors[error.path] = error
        if len(self.errors) <= NAMED_AT_MOST:
            logger.warning("Skipped an image that can no longer be read (%d so far): %s", len(self.errors), error)

    def report(self) -> None:
        if self.errors:
            logger.warning(
                "Images skipped in this run, as dataloader.dataset.skip_bad_images asks: %d.", len(self.errors)
            )

    def none_left(self, purpose: str) -> DataError:
        """Return the error for a run in which no image can be read any more."""
        last_error = next(reversed(self.errors.values()))
        return DataError(
            f"The {purpose} images can no longer be read, such as {last_error} "
            "Is their drive still there? Go on with --resume once it is."
        )
