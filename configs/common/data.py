"""The keys of `dataloader`. Each family adds its augmentation."""

dataloader = dict(
    dataset=dict(
        source=None,
        val_data=None,
        format="auto",
        classes=None,
        class_list="auto",
        splits="auto",
        crowd="auto",
        corners="auto",
        dont_care="ignore",
        val_fraction=0.2,
        group_copies=True,
        skip_bad_images=False,
        literal_labels=False,
        encoding="auto",
        orientation="auto",
        levels="auto",
        bands="auto",
        colours="auto",
    ),
    train=dict(total_batch_size=8, one_shape=True, limit_empty_tiles=True, num_workers="auto", augmentation=None),
)
