"""DenseCap: boxes, the localization layer, the language model, and the FCLN that joins them."""
