"""Run the migrations on the connection that `earmark.db.migration` provides, inside its transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
