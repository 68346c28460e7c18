"""Configs, jobs, hooks and result tables of accuracy.py and hard_cases.py.

Run configs store the names of the modules in `rows.PLUGIN_MODULES` and of their registered types.
Renaming one changes the config digest, so that existing runs are no longer found.
"""
