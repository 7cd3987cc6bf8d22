"""Ways to look inside a convnet. They compute; `helpers.show` draws."""
