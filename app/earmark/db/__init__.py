"""Connections, migrations, tables and shared queries."""
