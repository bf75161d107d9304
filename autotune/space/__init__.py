"""What may be tried: axes, rules, rounds, regimes and buckets."""
