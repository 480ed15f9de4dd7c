"""What knows of no actor: errors, text, alarms, parked tasks and guarded processes."""
