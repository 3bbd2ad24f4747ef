"""Files of every kind of storage behind one interface, `Backend`, and the handle cache."""
