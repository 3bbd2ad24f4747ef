"""Files on local disks and on servers, behind one interface, with the handle and disk caches."""
