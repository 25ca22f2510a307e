"""The clock, background tasks, file work, logging and memory, for every part that runs on the event loop."""

from router.runtime.clock import Clock
from router.runtime.tasks import Tasks
