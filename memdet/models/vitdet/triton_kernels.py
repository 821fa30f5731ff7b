"""Flash attention with a row and a column bias, in Triton. Only `triton_attention.py` imports this, when it launches.

A program serves one head and one tile of 8 x 8 cells in one window; a global block is one window as large as the grid.
It reads the projection where it lies, so windows are never cut out. A query has just 16 biases against a tile of keys,
and one small product with one-hot codes spreads them over the scores. Sizes are run-time values, so one build serves
every grid. Each result has one writer, so there are no atomics and the gradients repeat exactly.

A head's vectors are held as a pair of blocks, whose widths are powers of two: 80 is 64 + 16.

All tensors are contiguous. An image has T tokens, of which the first is the class token if `CLASS_TOKENS` is 1.

    qkv                 (B, T, 3, heads, D)
    padding             (3, heads, D), the token that fills up windows which overhang the grid
    output              (B, T - CLASS_TOKENS, heads, D)
    bias                (heads, B, T, length), each query times the rows' table and then the columns', before scaling
    log_sum             (heads, B, T), the base-2 logarithm of each query's softmax denominator
    delta               (heads, B, T), each output times its gradient, which softmax's backward pass subtracts
    class_token_shares  (programs, 2, D), each program's share in the gradient of that token's key and value
    padding_shares      (programs, 2, D), the same for the padding

`height` and `width` are the grid's, and `rows` and `columns` are a window's. The helpers pass a tuple, `window`:

    window[0]             the index in the grid of the window's first cell
    window[1]             the grid's width
    window[2], window[3]  the window's rows and columns
    window[4], window[5]  how many of those lie on the grid
"""

# Triton reads annotations, and has none for its blocks.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

SIDE = tl.constexpr(8)
LOG2_E = tl.constexpr(1.4426950408889634)
ABSENT = tl.constexpr(-60000.0)  # the bias of a key beyond its window: finite, as the codes multiply it by 0
kernel = triton.jit(do_not_specialize=["images", "heads", "height", "width", "rows", "columns", "length"])


@kernel
def forward(
    qkv, padding, bias, output, log_sum,
    images, heads, height, width, rows, columns, length,
    HEAD: tl.constexpr, SCALE: tl.constexpr, CLASS_TOKENS: tl.constexpr,
):  # fmt: skip
    """Write `output` and `log_sum` for one tile of queries."""
    y0, x0, window, in_qkv, in_head, in_output, in_bias = _locate(
        images, heads, height, width, rows, columns, CLASS_TOKENS
    )
    stride = heads * HEAD[0]
    qkv = qkv + in_qkv * HEAD[0]
    padding = padding + in_head * HEAD[0]
    y, x, cell, valid = _tile(y0, x0, window, SIDE)
    query = _load(qkv + cell * 3 * stride, valid, HEAD)
    codes = tl.trans(_codes(qkv))
    bias += in_bias * length

    # The online softmax keeps, for each query, its largest score so far, and relative to that the sum of the weights
    # and the weighted sum of the values. It starts from the class token, if there is one.
    if CLASS_TOKENS:
        key, value = _load_class_token(qkv, stride, HEAD)
        max_score = _row_products(query, key, HEAD) * (SCALE * LOG2_E)
        total = tl.full([SIDE * SIDE], 1, tl.float32)
        result = _scaled(value, total[:, None])
    else:
        max_score = tl.full([SIDE * SIDE], float("-inf"), tl.float32)
        total = tl.zeros([SIDE * SIDE], tl.float32)
        result = _zeros(HEAD)
    for key_y in range(0, _rows_to_visit(y0, x0, window), SIDE):
        for key_x in range(0, columns, SIDE):
            offsets, exists = _bias_offsets(y, x, cell * length, key_y, key_x, window)
            biases = tl.load(bias + offsets, valid[:, None] & exists, ABSENT)
            key, value = _load_keys(qkv, padding, stride, key_y, key_x, window, HEAD)
            scores = _dot(biases, codes, _products(query, key, HEAD)) * (SCALE * LOG2_E)
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(max_score - new_max)
            result = _add_weighted(_scaled(result, rescale[:, None]), weights, value, HEAD)
            max_score = new_max
            total = total * rescale + tl.sum(weights, 1)

    total = tl.where(valid, total, 1.0)
    _store(output + in_output * HEAD[0] + cell * stride, _scaled(result, 1 / total[:, None]), valid, HEAD)
    tl.store(log_sum + in_bias + cell, max_score + tl.log2(total), valid)


@kernel
def backward_to_queries(
    qkv, padding, bias, output, log_sum, grad_output, delta, grad_qkv, grad_bias, class_token_shares,
    images, heads, height, width, rows, columns, length,
    HEAD: tl.constexpr, SCALE: tl.constexpr, CLASS_TOKENS: tl.constexpr,
):  # fmt: skip
    """Add to `grad_bias`, which starts at zero, and write the queries' gradient, `class_token_shares` and `delta`."""
    y0, x0, window, in_qkv, in_head, in_output, in_bias = _locate(
        images, heads, height, width, rows, columns, CLASS_TOKENS
    )
    stride = heads * HEAD[0]
    qkv = qkv + in_qkv * HEAD[0]
    padding = padding + in_head * HEAD[0]
    y, x, cell, valid = _tile(y0, x0, window, SIDE)
    query = _load(qkv + cell * 3 * stride, valid, HEAD)
    codes = _codes(qkv)
    grad_result = _load(grad_output + in_output * HEAD[0] + cell * stride, valid, HEAD)
    mean = _row_products(grad_result, _load(output + in_output * HEAD[0] + cell * stride, valid, HEAD), HEAD)
    tl.store(delta + in_bias + cell, mean, valid)
    normaliser = tl.load(log_sum + in_bias + cell, valid, 0.0)
    bias = bias + in_bias * length
    grad_bias = grad_bias + in_bias * length
    if CLASS_TOKENS:
        key, value = _load_class_token(qkv, stride, HEAD)
        weight = tl.exp2(_row_products(query, key, HEAD) * (SCALE * LOG2_E) - normaliser)
        grad_score = weight * (_row_products(grad_result, value, HEAD) - mean)
        grad_query = _scaled(key, grad_score[:, None])
        _store_share(
            class_token_shares, _scaled(query, SCALE * grad_score[:, None]), _scaled(grad_result, weight[:, None]), HEAD
        )
    else:
        grad_query = _zeros(HEAD)

    # A query has 16 biases against a tile of keys: 8 for its rows, and then 8 for its columns.
    is_column = tl.arange(0, 2 * SIDE)[None, :] >= SIDE
    for key_y in range(0, _rows_to_visit(y0, x0, window), SIDE):
        grad_rows = tl.zeros([SIDE * SIDE, 2 * SIDE], tl.float32)
        for key_x in range(0, columns, SIDE):
            offsets, exists = _bias_offsets(y, x, cell * length, key_y, key_x, window)
            biases = tl.load(bias + offsets, valid[:, None] & exists, ABSENT)
            grad_columns = tl.load(grad_bias + offsets, valid[:, None] & exists & is_column, 0.0)
            key, value = _load_keys(qkv, padding, stride, key_y, key_x, window, HEAD)
            scores = _dot(biases, tl.trans(codes), _products(query, key, HEAD)) * (SCALE * LOG2_E)
            grad_scores = tl.exp2(scores - normaliser[:, None]) * (_products(grad_result, value, HEAD) - mean[:, None])
            grad_query = _add_weighted(grad_query, grad_scores, key, HEAD)
            grad_biases = _dot(grad_scores.to(codes.dtype), codes, None) * SCALE
            grad_rows += grad_biases
            tl.store(grad_bias + offsets, grad_columns + grad_biases, valid[:, None] & exists & is_column)
        offsets, exists = _bias_offsets(y, x, cell * length, key_y, 0, window)
        tl.store(grad_bias + offsets, grad_rows, valid[:, None] & exists & ~is_column)
        tl.debug_barrier()  # the next row of tiles reads the columns' sums, perhaps in other threads than wrote them
    _store(grad_qkv + in_qkv * HEAD[0] + cell * 3 * stride, _scaled(grad_query, SCALE), valid, HEAD)


@kernel
def backward_to_keys(
    qkv, padding, bias, log_sum, grad_output, delta, grad_qkv, padding_shares,
    images, heads, height, width, rows, columns, length,
    HEAD: tl.constexpr, SCALE: tl.constexpr, CLASS_TOKENS: tl.constexpr,
):  # fmt: skip
    """Write the keys' and values' gradients. Scores are (keys, queries) here."""
    y0, x0, window, in_qkv, in_head, in_output, in_bias = _locate(
        images, heads, height, width, rows, columns, CLASS_TOKENS
    )
    stride = heads * HEAD[0]
    qkv = qkv + in_qkv * HEAD[0]
    grad_output = grad_output + in_output * HEAD[0]
    key, value = _load_keys(qkv, padding + in_head * HEAD[0], stride, y0, x0, window, HEAD)
    grad_key = _zeros(HEAD)
    grad_value = _zeros(HEAD)
    codes = _codes(qkv)
    for query_y in range(0, window[4], SIDE // 2):  # half a tile at a time, or the registers spill
        for query_x in range(0, window[5], SIDE):
            y, x, cell, valid = _tile(query_y, query_x, window, SIDE // 2)
            offsets, exists = _bias_offsets(y, x, cell * length, y0, x0, window)
            biases = tl.load(bias + in_bias * length + offsets, valid[:, None] & exists, ABSENT)
            normaliser = tl.load(log_sum + in_bias + cell, valid, 0.0)
            mean = tl.load(delta + in_bias + cell, valid, 0.0)
            query = _load(qkv + cell * 3 * stride, valid, HEAD)
            grad_result = _load(grad_output + cell * stride, valid, HEAD)
            scores = _dot(codes, tl.trans(biases), _products(key, query, HEAD)) * (SCALE * LOG2_E)
            weights = tl.exp2(scores - normaliser[None, :])
            grad_value = _add_weighted(grad_value, weights, grad_result, HEAD)
            grad_key = _add_weighted(
                grad_key, weights * (_products(value, grad_result, HEAD) - mean[None, :]), query, HEAD
            )

    _, _, key_cell, key_valid = _tile(y0, x0, window, SIDE)
    grad_key = _scaled(grad_key, SCALE)
    grad_qkv = grad_qkv + in_qkv * HEAD[0] + key_cell * 3 * stride
    _store(grad_qkv + stride, grad_key, key_valid, HEAD)
    _store(grad_qkv + 2 * stride, grad_value, key_valid, HEAD)
    is_padding = tl.where(key_valid, 0.0, 1.0)[:, None]  # or beyond the window, where the gradient is zero
    _store_share(padding_shares, _scaled(grad_key, is_padding), _scaled(grad_value, is_padding), HEAD)


@triton.jit
def _locate(images, heads, height, width, rows, columns, CLASS_TOKENS: tl.constexpr):
    """Return this program's tile, its window, and where its head's first cell lies, counted in vectors.

    Programs run through (image, window, head, tile) on one axis, since the other two end at 65535.
    """
    index, x0 = _divmod(tl.program_id(0), tl.cdiv(columns, SIDE))
    index, y0 = _divmod(index, tl.cdiv(rows, SIDE))
    index, head = _divmod(index, heads)
    index, left = _divmod(index, tl.cdiv(width, columns))
    image, top = _divmod(index, tl.cdiv(height, rows))
    top = top * rows
    left = left * columns
    image = image.to(tl.int64)
    cells = height * width
    rows_on_grid = tl.minimum(rows, height - top)
    columns_on_grid = tl.minimum(columns, width - left)
    window = top * width + left, width, rows, columns, rows_on_grid, columns_on_grid
    in_qkv = (image * (cells + CLASS_TOKENS) + CLASS_TOKENS) * 3 * heads + head
    in_bias = (head * images + image) * (cells + CLASS_TOKENS) + CLASS_TOKENS
    return y0 * SIDE, x0 * SIDE, window, in_qkv, head, image * cells * heads + head, in_bias


@triton.jit
def _divmod(index, count):
    return index // count, index % count


@triton.jit
def _tile(y0, x0, window, ROWS: tl.constexpr):
    """Return each cell's row and column in the window, its index in the grid, and whether a token lies there."""
    y = y0 + tl.arange(0, ROWS * SIDE) // SIDE
    x = x0 + tl.arange(0, ROWS * SIDE) % SIDE
    return y, x, window[0] + y * window[1] + x, (y < window[4]) & (x < window[5])


@triton.jit
def _rows_to_visit(y0, x0, window):
    """Return the window's rows, or 0 if this tile of queries holds nothing but padding."""
    return tl.where((y0 < window[4]) & (x0 < window[5]), window[2], 0)


@triton.jit
def _bias_offsets(y, x, start, key_y, key_x, window):
    """Return where each query's biases for a tile's 8 rows and 8 columns lie, and which of those the window has."""
    slot = tl.arange(0, 2 * SIDE)[None, :]
    rows = window[2]
    columns = window[3]
    key = tl.where(slot < SIDE, key_y + slot, key_x + slot - SIDE)
    query = tl.where(slot < SIDE, (start + y + rows - 1)[:, None], (start + x + 2 * rows + columns - 2)[:, None])
    return query - key, key < tl.where(slot < SIDE, rows, columns)


@triton.jit
def _codes(like):
    """Return (64, 16): for each cell of a tile, its row and then its column, one-hot."""
    cell = tl.arange(0, SIDE * SIDE)[:, None]
    slot = tl.arange(0, 2 * SIDE)[None, :]
    return tl.where((slot == cell // SIDE) | (slot == cell % SIDE + SIDE), 1.0, 0.0).to(like.dtype.element_ty)


@triton.jit
def _load_keys(qkv, padding, stride, y0, x0, window, HEAD: tl.constexpr):
    """Return the keys and the values of one tile. A cell beyond the grid reads the padding."""
    _, _, cell, valid = _tile(y0, x0, window, SIDE)
    # Choosing between addresses, not values, leaves the loads free to go straight to shared memory.
    tokens = tl.where(valid, qkv + cell * 3 * stride, padding)
    if HEAD[0] % 8 == 0:
        tokens = tl.multiple_of(tokens, 16)  # bytes. The compiler loses that in the choice, and would load one by one.
    return _load(tokens + stride, None, HEAD), _load(tokens + 2 * stride, None, HEAD)


@triton.jit
def _load_class_token(qkv, stride, HEAD: tl.constexpr):
    """Return the class token's key and value, repeated for each query of a tile. It lies just before the grid."""
    tokens = qkv - 3 * stride + tl.zeros([SIDE * SIDE], tl.int32)
    return _load(tokens + stride, None, HEAD), _load(tokens + 2 * stride, None, HEAD)


# What follows works on pairs of blocks. HEAD is the head's width and the two blocks'. If the first block covers the
# head, the second is a stand-in that never reaches memory or a product, and the compiler drops it.


@triton.jit
def _load(vectors, mask, HEAD: tl.constexpr):
    first = _load_block(vectors, mask, 0, HEAD[1], HEAD[0])
    if HEAD[0] > HEAD[1]:
        second = _load_block(vectors, mask, HEAD[1], HEAD[2], HEAD[0])
    else:
        second = _block_of_zeros(vectors.shape[0], HEAD[2]).to(first.dtype)
    return first, second


@triton.jit
def _load_block(vectors, mask, START: tl.constexpr, SIZE: tl.constexpr, END: tl.constexpr):
    channel = START + tl.arange(0, SIZE)[None, :]
    if mask is not None:
        block = tl.load(vectors[:, None] + channel, mask[:, None] & (channel < END), 0.0)
    else:
        block = tl.load(vectors[:, None] + channel, channel < END, 0.0)
    return block


@triton.jit
def _store(vectors, pair, mask, HEAD: tl.constexpr):
    channel = tl.arange(0, HEAD[1])[None, :]
    tl.store(vectors[:, None] + channel, pair[0], mask[:, None] & (channel < HEAD[0]))
    if HEAD[0] > HEAD[1]:
        rest = HEAD[1] + tl.arange(0, HEAD[2])[None, :]
        tl.store(vectors[:, None] + rest, pair[1], mask[:, None] & (rest < HEAD[0]))


@triton.jit
def _store_share(shares, grad_key, grad_value, HEAD: tl.constexpr):
    """Sum both over the tile, into this program's place."""
    place = shares + (tl.program_id(0).to(tl.int64) * 2 + tl.arange(0, 1)) * HEAD[0]
    always = tl.arange(0, 1) == 0
    _store(place, (tl.sum(grad_key[0], 0)[None, :], tl.sum(grad_key[1], 0)[None, :]), always, HEAD)
    _store(place + HEAD[0], (tl.sum(grad_value[0], 0)[None, :], tl.sum(grad_value[1], 0)[None, :]), always, HEAD)


@triton.jit
def _zeros(HEAD: tl.constexpr):
    return _block_of_zeros(SIDE * SIDE, HEAD[1]), _block_of_zeros(SIDE * SIDE, HEAD[2])


@triton.jit
def _block_of_zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros([ROWS, COLUMNS], tl.float32)  # Triton 3.6 takes a tuple's item as an argument, but not in a shape


@triton.jit
def _scaled(pair, factor):
    return pair[0].to(tl.float32) * factor, pair[1].to(tl.float32) * factor


@triton.jit
def _row_products(left, right, HEAD: tl.constexpr):
    total = tl.sum(left[0].to(tl.float32) * right[0].to(tl.float32), 1)
    if HEAD[0] > HEAD[1]:
        total += tl.sum(left[1].to(tl.float32) * right[1].to(tl.float32), 1)
    return total


@triton.jit
def _products(left, right, HEAD: tl.constexpr):
    """Return left @ right.T."""
    total = _dot(left[0], tl.trans(right[0]), None)
    if HEAD[0] > HEAD[1]:
        total = _dot(left[1], tl.trans(right[1]), total)
    return total


@triton.jit
def _add_weighted(total, weights, pair, HEAD: tl.constexpr):
    """Return total + weights @ pair."""
    weights = weights.to(pair[0].dtype)
    second = total[1]
    if HEAD[0] > HEAD[1]:
        second = _dot(weights, pair[1], second)
    return _dot(weights, pair[0], total[0]), second


@triton.jit
def _dot(left, right, total):
    return tl.dot(left, right, total, input_precision="ieee")  # which concerns fp32 alone
