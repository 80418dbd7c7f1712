"""The `fact_check` reward, which splits a caption into claims and checks each of them against the photo."""
