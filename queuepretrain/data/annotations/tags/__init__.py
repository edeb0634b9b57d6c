"""Any number of labels for each image, from the forms in which people keep them."""
