"""`memdet train`"""

import argparse

from memdet.cli.selection import add_selection, selection_of

OWN_FLAGS = ("resume", "eval_only", "num_gpus", "num_machines", "machine_rank", "dist_url")
COMMON_OVERRIDES = """common overrides (--print-config shows every key):
  train.max_iter=5000                                 train for this many steps
  train.early_stopping=3                              stop after this many evaluations without a better score
  train.freeze_blocks=6                               leave the first blocks of the backbone as they are
  train.ema.enabled=True                              keep a moving average of the weights, and save that
  train.tile_size=1024                                cut huge images with small objects into tiles
  train.memory_limit=5GiB                             leave the rest of the card to other programs
  train.loggers=tensorboard,wandb                     send the curves to these trackers; mlflow is the third
  dataloader.dataset.classes=cat,dog                  keep only these classes
  dataloader.train.augmentation.horizontal_flip=False never mirror an image
  dataloader.train.num_workers=2                      load images in this many processes"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.epilog = COMMON_OVERRIDES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--output", metavar="DIR", help="the run's folder; by default output/PRESET")
    parser.add_argument(
        "--print-config", action="store_true", help="print the config, with the reason for each derived value, and stop"
    )
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    parser.add_argument("--eval-only", action="store_true", help="only score the weights on the validation images")

    several = parser.add_argument_group("several GPUs and machines")
    several.add_argument(
        "--num-gpus", metavar="N", type=int, default=1, help="the GPUs to use on each machine; on a CPU, the processes"
    )
    several.add_argument("--num-machines", metavar="N", type=int, default=1, help="the machines that train together")
    several.add_argument("--machine-rank", metavar="R", type=int, default=0, help="this machine's number, from 0")
    several.add_argument("--dist-url", metavar="URL", default="auto", help="tcp://HOST:PORT of machine number 0")


def run(arguments: argparse.Namespace) -> int:
    from memdet.api.show_config import config_as_yaml
    from memdet.api.train import train
    from memdet.config.selection import Selection

    selection = selection_of(arguments) | {"output": arguments.output}
    if arguments.print_config:
        print(config_as_yaml(Selection(**selection), arguments.resume), end="")
    else:
        train(**selection, **{name: getattr(arguments, name) for name in OWN_FLAGS})
    return 0
