"""Photos to features: opening files, backbones, detectors, precomputed features and their cache."""
