"""The keys of `train`. docs/configs.md explains each."""

train = dict(
    # The recipe: these decide what is learned.
    init_checkpoint="coco",
    image_size=1024,
    tile_size="auto",  # the window that the model sees, in the image's own pixels; None for whole images
    epochs=None,
    hours=None,  # wins over epochs
    max_iter=None,  # wins over both
    freeze_blocks=0,
    clip_grad_norm=None,
    seed=0,
    ema=dict(enabled=False, decay=0.999, device="auto"),
    early_stopping=None,  # evaluations without gain
    # Memory and precision.
    device="auto",
    gpu="auto",
    amp=dict(enabled="auto", dtype="auto"),
    micro_batch_size="auto",
    checkpointing="auto",
    optimizer_state="auto",
    offload_gradients="auto",
    attention="auto",
    memory_limit=None,
    shard_optimizer=False,
    compile=False,
    cuda_graphs="auto",
    # What is written, and when.
    output_dir="auto",
    eval_period="auto",
    log_period=20,
    loggers=["tensorboard"],
    log_images=False,  # whether MLflow and W&B get pictures
    callbacks=[],
    checkpointer=dict(period="auto", minutes=15, max_to_keep=2),
)
