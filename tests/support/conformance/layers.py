"""Models of torch.nn's layers."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from conformance.harness import ADAM, Model, case, mlp, tokens


def as_sequence(x):
    """`[16, 4, 8]`."""
    return torch.stack([x.roll(n, 1) for n in range(4)], 1)


def as_image(x):
    """`[16, 1, 8, 8]`."""
    return (x[:, :, None] * x[:, None, :]).unsqueeze(1)


def padding(x):
    """True for the last steps of some sequences."""
    return torch.arange(4) > 1 + (x[:, :1] > 0) + (x[:, 1:2] > 0)


def pooled(body, of=as_sequence, **more):
    """`body(self, inputs)` gives `[16, steps, 8]`, whose mean is classified."""
    return Model(lambda m, x: m.head(body(m, of(x), x).mean(1)), head=nn.Linear(8, 3), **more)


def on_images(*layers):
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    return Model(lambda m, x: m.net(as_image(x)), net=net)


@case(optimizer=ADAM)
def activations():
    kinds = (nn.GELU, nn.SiLU, nn.ELU, nn.Mish, nn.PReLU, nn.Softplus, nn.Hardswish, nn.SELU)
    return mlp(*(kind() for kind in kinds))


@case(is_quick=True)
def batch_norm_and_dropout():
    return mlp(nn.BatchNorm1d(8), nn.Dropout(0.3))


@case(ends="eager", saying="reads a tensor's value")
def batch_norm_with_a_cumulative_average():
    return mlp(nn.BatchNorm1d(8, momentum=None))


@case()
def other_norms():
    return mlp(nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8))


@case()
def alpha_dropout():
    return mlp(nn.SELU(), nn.AlphaDropout(0.2))


@case(ends="eager", saying="cannot be lifted")
def random_leaky_relu():
    return mlp(nn.RReLU())


@case()
def convolutions():
    return on_images(
        nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.2),
        nn.Conv2d(4, 4, 3, groups=2, dilation=1),
    )


@case()
def upsampling():
    return on_images(
        nn.ConvTranspose2d(1, 16, 2, 2),
        nn.PixelShuffle(2),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.Upsample(scale_factor=0.5, mode="bilinear"),
        nn.Tanh(),
    )


@case()
def channels_last():
    model = on_images(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
    return model.to(memory_format=torch.channels_last)


@case()
def spatial_transformer():
    def forward(m, x):
        image = as_image(x)
        theta = torch.eye(2, 3) + 0.1 * m.where(x).view(-1, 2, 3)
        grid = functional.affine_grid(theta, image.shape, align_corners=False)
        return m.head(functional.grid_sample(image, grid, align_corners=False).flatten(1))

    return Model(forward, where=nn.Linear(8, 6), head=nn.Linear(64, 3))


@case()
def lstm():
    layer = nn.LSTM(8, 4, num_layers=2, dropout=0.2, bidirectional=True, batch_first=True)
    return pooled(lambda m, steps, x: m.layer(steps)[0], layer=layer)


@case()
def gru_cell():
    def body(m, steps, x):
        states = [m.start.expand(len(x), -1)]
        for step in steps.unbind(1):
            states.append(m.cell(step, states[-1]))
        return torch.stack(states, 1)

    return pooled(body, cell=nn.GRUCell(8, 8), start=nn.Parameter(torch.zeros(8)))


@case(ends="eager", saying="depends on values")
def packed_sequences():
    def body(m, steps, x):
        packed = rnn.pack_padded_sequence(steps, (~padding(x)).sum(1), True, enforce_sorted=False)
        return rnn.pad_packed_sequence(m.layer(packed)[0], batch_first=True)[0]

    return pooled(body, layer=nn.GRU(8, 8))


@case()
def attention_with_padding():
    def body(m, steps, x):
        return m.attention(steps, steps, steps, key_padding_mask=padding(x))[0]

    return pooled(body, attention=nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True))


@case(is_quick=True)
def causal_transformer_encoder():
    def body(m, steps, x):
        return m.encoder(steps, mask=nn.Transformer.generate_square_subsequent_mask(4))

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return pooled(body, encoder=nn.TransformerEncoder(layer, 1))


@case()
def whole_transformer():
    def body(m, steps, x):
        mask = torch.ones(4, 4, dtype=torch.bool).triu(1)
        return m.transformer(steps, steps.flip(1), tgt_mask=mask, src_key_padding_mask=padding(x))

    return pooled(body, transformer=nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True))


@case()
def scaled_dot_product_attention():
    def body(m, steps, x):
        query, key, value = m.inputs(steps).unsqueeze(1).chunk(3, -1)
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]

    return pooled(body, inputs=nn.Linear(8, 24))


@case()
def embedding_with_padding_and_a_largest_norm():
    table = nn.Embedding(20, 8, padding_idx=0, max_norm=2.0)
    return pooled(lambda m, words, x: m.table(words), tokens, table=table)


@case()
def embedding_bag():
    return Model(lambda m, x: m.bag(tokens(x)), bag=nn.EmbeddingBag(20, 3))


@case(ends="eager", saying="sparse", is_quick=True)
def sparse_embedding():
    return pooled(
        lambda m, words, x: m.table(words), tokens, table=nn.Embedding(20, 8, sparse=True)
    )


@case()
def tied_embedding():
    model = Model(
        loss=lambda m, x, y: functional.cross_entropy(m.output(m.table(tokens(x)).mean(1)), y),
        table=nn.Embedding(20, 8),
        output=nn.Linear(8, 20),
    )
    model.output.weight = model.table.weight
    return model


@case()
def bilinear_and_einsum():
    def forward(m, x):
        return m.pairs(x, x.flip(1)) + torch.einsum("bi,bj,ijk->bk", x, x, m.tensor)

    return Model(forward, pairs=nn.Bilinear(8, 8, 3), tensor=nn.Parameter(torch.randn(8, 8, 3) / 8))


@case()
def mixture_of_experts():
    def forward(m, x):
        weights, chosen = m.gate(x).softmax(-1).topk(2)
        outputs = torch.stack([expert(x) for expert in m.experts], 1)
        return (outputs.gather(1, chosen[..., None].expand(-1, -1, 3)) * weights[..., None]).sum(1)

    return Model(forward, gate=nn.Linear(8, 4), experts=nn.ModuleList(mlp() for _ in range(4)))


@case(ends="eager", saying="depends on values")
def experts_chosen_by_a_mask():
    def forward(m, x):
        logits = x.new_zeros(len(x), 3)
        for expert, rows in zip(m.experts, (x[:, 0] > 0, x[:, 0] <= 0)):
            logits[rows] = expert(x[rows])
        return logits

    return Model(forward, experts=nn.ModuleList([mlp(), mlp()]))


@case()
def fourier_features():
    return Model(
        lambda m, x: m.head(torch.fft.rfft(m.first(x)).abs()),
        first=nn.Linear(8, 8),
        head=nn.Linear(5, 3),
    )


@case(ends="refused", saying="view_as_real")
def complex_weights():
    weight = nn.Parameter(torch.randn(8, 3, dtype=torch.cfloat))
    return Model(lambda m, x: (x.cfloat() @ m.weight).abs(), weight=weight)


@case(ends="refused", saying="model.1 is a LazyLinear", is_quick=True)
def lazy_layer():
    return mlp(nn.LazyLinear(8))


@case(is_quick=True)
def scripted_submodule():
    return mlp(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3))))


@case()
def traced_submodule():
    return mlp(torch.jit.trace(nn.Linear(8, 8), torch.zeros(1, 8)))


@case()
def many_losses():
    def loss(m, x, y):
        logits, wanted = m.net(x), functional.one_hot(y, 3).float()
        return (
            functional.cross_entropy(logits, y, torch.tensor([1.0, 2, 3]), label_smoothing=0.1)
            + functional.binary_cross_entropy_with_logits(logits, wanted)
            + functional.kl_div(logits.log_softmax(-1), wanted, reduction="batchmean")
            + functional.smooth_l1_loss(logits, wanted)
            + functional.multi_margin_loss(logits, y)
            + functional.triplet_margin_loss(logits, wanted, wanted.roll(1, 1))
        )

    return Model(loss=loss, net=mlp())


@case(ends="eager", saying="ctc_loss")
def ctc_loss():
    def loss(m, x, y):
        scores = m.net(as_sequence(x)).transpose(0, 1).log_softmax(-1)
        lengths = (~padding(x)).sum(1)
        return functional.ctc_loss(scores, y.clamp(min=1)[:, None], lengths, torch.ones_like(y))

    return Model(loss=loss, net=mlp())
