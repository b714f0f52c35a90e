"""Finding a source's files and reading their documents, with one reader for each file format."""
