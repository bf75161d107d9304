"""Reading and writing text: plain, delimited and YAML."""
