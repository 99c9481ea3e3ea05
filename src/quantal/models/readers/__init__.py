"""One reader for each file format. Each parses a file into ModelContents, and reads tensor data on demand."""
