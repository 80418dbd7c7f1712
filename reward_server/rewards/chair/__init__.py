"""The `chair` reward, which looks up the objects that a caption names among those that people labelled."""
