"""The one owner of what is kept on disk, and its format."""
