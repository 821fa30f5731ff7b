"""The words that `class_names.py` knows. A slash joins two that a flip exchanges."""

_TURNS = "cw/ccw cw/acw clockwise/counterclockwise"  # any mirror reverses these

HORIZONTAL_WORDS = f"""
    left/right lh/rh lhs/rhs lt/rt west/east westbound/eastbound northwest/northeast southwest/southeast nw/ne sw/se
    port/starboard sinister/dexter {_TURNS}
    links/rechts linke/rechte linker/rechter linkes/rechtes linken/rechten
    gauche/droite gauche/droit izquierda/derecha izquierdo/derecho izq/der sinistra/destra sinistro/destro sx/dx
    esquerda/direita esquerdo/direito stanga/dreapta stânga/dreapta vänster/höger venstre/højre venstre/høyre
    vasen/oikea lewy/prawy lewa/prawa lewo/prawo levý/pravý levá/pravá vlevo/vpravo lijevo/desno levo/desno
    bal/jobb sol/sağ sol/sag kiri/kanan kaliwa/kanan trái/phải trai/phai zuo/you hidari/migi
    левый/правый левая/правая левое/правое лево/право влево/вправо налево/направо лівий/правий ліва/права
    αριστερά/δεξιά يسار/يمين چپ/راست שמאל/ימין 左/右 왼/오른 좌/우 좌회전/우회전
    ←/→ ↖/↗ ↙/↘ ↰/↱ ↺/↻ ⬅/➡
"""
HORIZONTAL_LETTERS = "l/r b/d p/q"

VERTICAL_WORDS = f"""
    up/down upward/downward upwards/downwards north/south northbound/southbound northwest/southwest
    northeast/southeast nw/sw ne/se {_TURNS}
    hoch/runter aufwärts/abwärts arriba/abajo omhoog/omlaag вверх/вниз ↑/↓ ↖/↙ ↗/↘ ↺/↻ ⬆/⬇
"""
VERTICAL_LETTERS = "u/d b/p d/q"
UNSURE_VERTICAL_WORDS = """
    top/bottom upper/lower above/below upright/inverted upright/upside oben/unten haut/bas cima/baixo 上/下
"""

# Things whose mirror image is the same kind of thing, and plain words that describe them: the classes of COCO and
# Pascal VOC, and others that are common in detection. A name is safe if all its words are here.
SIDELESS_WORDS = """
    person people human man men woman women child children pedestrian rider cyclist worker player face head body
    bicycle bike motorcycle motorbike scooter tricycle car van bus truck lorry trailer tractor forklift taxi ambulance
    vehicle train tram airplane aeroplane plane aircraft helicopter drone boat ship
    traffic light fire hydrant stop sign parking meter bench cone pole barrier pothole crack building house door window
    animal bird cat kitten dog puppy horse sheep goat cow cattle pig chicken duck rabbit deer fox wolf elephant bear
    zebra giraffe lion tiger monkey raccoon squirrel rat fish insect bee
    backpack umbrella handbag bag tie suitcase hat helmet hardhat vest mask safety
    frisbee ski snowboard sports ball kite baseball bat glove skateboard surfboard tennis racket
    bottle can wine glass cup mug fork knife spoon bowl plate box pallet
    banana apple sandwich orange broccoli carrot hot pizza donut cake egg fruit tomato strawberry grape lemon
    chair couch sofa potted pottedplant plant tree flower leaf weed crop bed dining table diningtable toilet
    tv tvmonitor monitor laptop mouse remote keyboard cell phone microwave oven toaster sink refrigerator
    book clock vase scissors teddy hair drier dryer toothbrush smoke flame
    red green blue yellow white black brown grey gray small large big ripe unripe no with without other background
"""
