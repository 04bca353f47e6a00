"""Every decision that needs no compiler: configurations, schedules, the planner and the lock."""
