"""Shapes as people have them: typed, in tables, in YAML or JSON, or implied by a model."""
