"""Return estimators on plain, time-major arrays."""
