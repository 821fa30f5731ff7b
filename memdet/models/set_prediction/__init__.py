"""What YOLOS, DETR and RF-DETR share.

These models answer with a fixed number of *queries*, each of which is a box with class scores. In training, the
matcher gives every object to one query, and the other queries learn to find nothing. So they need no NMS.

One answer of Q queries is a *set*. A model may give several sets in training, such as one for each decoder layer.
Each set is matched on its own, and their losses add up.

Shapes in this package use these letters: S sets, B images, Q queries in a set, K classes, N objects in the pass's most
crowded image, and C channels. A box is its centre and size, as shares of its image, unless it is called `corners`.
"""
