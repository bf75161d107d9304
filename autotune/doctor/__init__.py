"""What this machine has and lacks, each lack with its remedy."""
