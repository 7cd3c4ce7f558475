"""Error rates, reports and labeled calls, which also refine a group's calibration."""
