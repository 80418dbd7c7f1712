"""Image features: opening photos, vision backbones, object detectors, precomputed features and their caches."""
