"""The classes of the published detectors (COCO Consortium, cocodataset.org)."""

_BY_ID = (
    "-,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,-,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,-,backpack,umbrella,-,-,handbag,tie,"
    "suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,"
    "bottle,-,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,"
    "cake,chair,couch,potted plant,bed,-,dining table,-,-,toilet,-,tv,laptop,mouse,remote,keyboard,cell phone,"
    "microwave,oven,toaster,sink,refrigerator,-,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
# DETR, YOLOS and RF-DETR have a class for every id up to 90. Eleven of those ids are never labelled.
NO_CLASS = "N/A"
COCO_CLASSES_BY_ID = tuple(NO_CLASS if name == "-" else name for name in _BY_ID.split(","))
COCO_CLASSES = tuple(name for name in COCO_CLASSES_BY_ID if name != NO_CLASS)


def coco_classes(count: int) -> list[str] | None:
    """Return the classes of a published detector whose layers have so many; None if there is no such detector."""
    for names in (COCO_CLASSES, COCO_CLASSES_BY_ID):
        if len(names) == count:
            return list(names)
    return None
