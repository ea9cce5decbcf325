"""What a run shows and what it keeps."""
