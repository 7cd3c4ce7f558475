"""Commands that measure the results reported in docs/."""
