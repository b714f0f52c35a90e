"""From a source's files to its documents."""
