"""Enrollment and management of speakers and their recordings."""
