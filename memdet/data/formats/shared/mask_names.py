"""The words by which the names of files and folders tell masks from photos."""

import re

from memdet.data.formats.shared.split_names import words_of

MASK_WORD = re.compile(
    r"(mask|label|annot|anno|ann|annotation|gt|groundtruth|truth|seg|segm|segmentation|segmap|semantic"
    r"|semseg|instance|inst|trimap|target|matte|labelmap|labelid|instanceid|labeltrainid|gtfine|gtcoarse|manual)s?"
    r"|segmentation(class|object)\w*"
)
MASK_ENDING = re.compile(r"l|m|lab|lbl|colou?r|id|ids|class|classes|object|objects|binary")  # only after a name
IMAGE_WORD = re.compile(
    r"(image|img|jpegimage|photo|picture|frame|input|original|source|leftimg8bit)s?|rgb|sat|raw|jpe?g|png|tiff?|bmp"
)
DRAWING_WORD = re.compile(r"vis|viz|visuali[sz]ations?|visuali[sz]ed|overlays?|previews?")
NEGATIONS = frozenset({"no", "non", "not", "with", "without", "incorrect", "wearing"})  # as in `without_mask`


def names_masks(name: str) -> bool:
    """Whether a folder's name, such as `masks`, `train_gt` or `SegmentationClass`, is one for masks."""
    words = words_of(name)
    return any(map(MASK_WORD.fullmatch, words)) and NEGATIONS.isdisjoint(words)
