"""The maintainers' tools. They are not in the wheel."""
