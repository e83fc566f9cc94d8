"""One reader for each tool: file -> Chain. All gate reordering and transposing happens here."""
