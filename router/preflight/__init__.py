"""`router check`: tries the config and the fleet, and says what to change."""

from router.preflight.report import show
from router.preflight.run import check_fleet
