"""`router check`: tries the config and the fleet with real requests, and says what to change.

fleet.py runs the checks in order, and worker.py runs those of a single worker. Each check gives `Finding`s
(findings.py), which report.py prints. Advice that depends on the engine is in the engine's adapter.
"""

from router.check.files import check_config
from router.check.fleet import check_fleet
from router.check.report import show
