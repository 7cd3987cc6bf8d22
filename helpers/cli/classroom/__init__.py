"""For teachers: other editions of the lessons, and marking what students hand in."""
