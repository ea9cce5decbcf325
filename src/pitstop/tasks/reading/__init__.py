"""From the files that users keep to rows: dicts, each with the place where it was found."""
