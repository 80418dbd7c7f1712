"""A split's photos and their features, as the learner reads them."""
