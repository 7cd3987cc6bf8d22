"""Figures and widgets. They draw what the other packages compute."""
