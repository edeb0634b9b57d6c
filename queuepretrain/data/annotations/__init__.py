"""Labels, boxes, masks and questions, as annotation tools write them."""
