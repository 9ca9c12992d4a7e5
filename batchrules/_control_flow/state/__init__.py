"""Keeps whatever outlives a pass: a tensor that is edited, a module's attribute, a cache."""
