"""The stored model: its schema, migrations, result keys and cell index."""
