"""Shows a verdict and its snapshot. Nothing here decides anything.

`finding_facts`, `job_facts`, `roles` and `stack_tree` gather what there is to say, and each format
is a view of those.
"""
