#!/usr/bin/env python
"""`memdet train` as a script, with the flags of detectron2's lazyconfig_train_net.py.

python tools/train.py --preset vitdet_b_12gb --data path/to/dataset dataloader.train.total_batch_size=4
"""

import sys

from memdet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
