"""Source text for an exported config, where a model needs what detectron2's own classes have no argument for."""

from memdet.models.vitdet.spec import SIZE_DIVISOR

PADDED_PYRAMID = f"""

class PaddedPyramid(SimpleFeaturePyramid):
    size_divisibility = {SIZE_DIVISOR}  # without square_pad, the base class asks for no padding at all

"""

STEM_PYRAMID = '''

class StemPyramid({base}):
    """Convolutions on the pixels add detail to the two finest levels."""

    def __init__(self, *, out_channels, width={width}, **arguments):
        super().__init__(out_channels=out_channels, **arguments)
        nn, first = torch.nn, -(-width // 2)

        def layer(in_channels, stride):
            return nn.Conv2d(in_channels, width, stride + 2, stride, 1), get_norm("LN", width), nn.GELU()

        self.stem = nn.Module()
        self.stem.to_4 = nn.Sequential(nn.Conv2d(3, first, 4, 2, 1), nn.GELU(), *layer(first, 2), *layer(width, 1))
        self.stem.to_8 = nn.Sequential(*layer(width, 2))
        self.stem.out_4 = Conv2d(width, out_channels, 1, bias=False, norm=get_norm("LN", out_channels))
        self.stem.out_8 = Conv2d(width, out_channels, 1, bias=False, norm=get_norm("LN", out_channels))

    def forward(self, images):
        levels, fine = super().forward(images), self.stem.to_4(images)
        levels["p2"] = levels["p2"] + self.stem.out_4(fine)
        levels["p3"] = levels["p3"] + self.stem.out_8(self.stem.to_8(fine))
        return levels

'''

TAPPED_VIT = '''

class TappedViT({base}):
    """The same parameters. It gives the sum of some blocks' normalised outputs instead of the last one's."""

    tapped_blocks = {blocks}

    def forward(self, images):
        outputs = []
        blocks = [self.blocks[index] for index in self.tapped_blocks]
        hooks = [block.register_forward_hook(lambda _, __, output: outputs.append(output)) for block in blocks]
        last = super().forward(images)["last_feat"]
        for hook in hooks:
            hook.remove()
        height, width = last.shape[2:]
        tokens = sum(torch.nn.functional.layer_norm(output, output.shape[-1:]) for output in outputs).flatten(1, -2)
        return {{"last_feat": tokens[:, -height * width :].unflatten(1, (height, width)).permute(0, 3, 1, 2)}}

'''

CLASS_TOKEN_VIT = '''

class ClassTokenViT(ViT):
    """The same parameters. The first row of pos_embed is a token that sees every patch and that every window sees."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        for block in self.blocks:
            block.forward = partial(self.run_block, block)

    def forward(self, images):
        patches = self.patch_embed(images)
        grid = patches.shape[1:3]
        patches = patches + utils.get_abs_pos(self.pos_embed, True, grid)
        tokens = torch.cat([self.pos_embed[:, :1].expand(len(patches), -1, -1), patches.flatten(1, 2)], 1)
        for block in self.blocks:
            tokens = block(tokens, grid)
        return {"last_feat": tokens[:, 1:].unflatten(1, grid).permute(0, 3, 1, 2)}

    def run_block(self, block, tokens, grid):
        tokens = tokens + block.drop_path(self.attend(block.attn, block.norm1(tokens), grid, block.window_size))
        return tokens + block.drop_path(block.mlp(block.norm2(tokens)))

    @staticmethod
    def attend(attn, tokens, grid, window):
        def split_heads(part):
            return attn.qkv(part).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)

        def mix(scores, values):
            return (scores.softmax(-1) @ values).unflatten(0, (-1, attn.num_heads)).transpose(1, 2).flatten(2)

        queries, keys, values = split_heads(tokens)
        summary = mix(attn.scale * queries[:, :1] @ keys.mT, values)

        patches = tokens[:, 1:].unflatten(1, grid)
        if window:
            patches, padded_grid = utils.window_partition(patches, window)
        shape = patches.shape[1:3]
        shared = tokens[:, :1].repeat_interleave(len(patches) // len(tokens), 0)
        queries, keys, values = split_heads(torch.cat([shared, patches.flatten(1, 2)], 1))
        queries = queries[:, 1:]
        to_shared, to_patches = (attn.scale * queries @ part.mT for part in (keys[:, :1], keys[:, 1:]))
        to_patches = utils.add_decomposed_rel_pos(to_patches, queries, attn.rel_pos_h, attn.rel_pos_w, shape, shape)
        patches = mix(torch.cat([to_shared, to_patches], -1), values).unflatten(1, shape)
        if window:
            patches = utils.window_unpartition(patches.contiguous(), window, padded_grid, grid)
        return attn.proj(torch.cat([summary, patches.flatten(1, 2)], 1))

'''
