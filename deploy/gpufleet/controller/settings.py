"""How the controller was told to run. Times are in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: tuple[str, int]
    interval: float
    timeout: float
    reconcile_interval: float
    restart_after: float
    restart_budget: int
    observe_only: bool = False
    insecure: bool = False
    lease: str | None = None

    @property
    def tick(self) -> float:
        """Between looks at what costs nothing to look at."""
        return min(self.interval / 5, 3)

    @property
    def sensor_interval(self) -> float:
        return min(4 * self.interval, self.reconcile_interval)
