"""Each primitive in plain torch. Arithmetic is in the statistics' dtype; only stores round."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from endoshot.kernels.dense.primitives import EPSILON, Norm, Sink, Stats

PIXELS = (0, 1, 2)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _nchw(x: Tensor) -> Tensor:
    return _wide(x).permute(0, 3, 1, 2)


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _read(x: Tensor, norm: Norm) -> Tensor:
    scale = norm.gamma * (norm.var + EPSILON).rsqrt()
    return (x * scale + (norm.beta - scale * norm.mean)).relu()


def _read_backward(x: Tensor, norm: Norm, da: Tensor, sink: Sink, add: bool = False) -> None:
    rstd = (norm.var + EPSILON).rsqrt()
    scale, dz = norm.gamma * rstd, da * (_read(x, norm) > 0)
    sink.dbeta.copy_(dz.sum(PIXELS))
    sink.dgamma.copy_((dz * (x - norm.mean) * rstd).sum(PIXELS))
    for total, part in ((sink.g, dz), (sink.sum_g, sink.dbeta), (sink.sum_gx, sink.dgamma)):
        total.copy_(total + scale * part if add else scale * part)


def _store(y: Tensor, out: Tensor, stats: Stats | None) -> None:
    out.copy_(y)
    if stats is not None:
        stats.mean.copy_(_wide(out).mean(PIXELS))
        stats.var.copy_(_wide(out).var(PIXELS, correction=0))


def _conv(a: Tensor, w: Tensor, stride: int = 1) -> Tensor:
    return _nhwc(F.conv2d(_nchw(a), _nchw(w), stride=stride, padding=w.shape[1] // 2))


def _weight_gradient(a: Tensor, dy: Tensor, dw: Tensor, stride: int = 1) -> None:
    dw.copy_(_nhwc(conv2d_weight(_nchw(a), _nchw(dw).shape, _nchw(dy), stride, dw.shape[1] // 2)))


def _data_gradient(x: Tensor, w: Tensor, dy: Tensor) -> Tensor:
    return _nhwc(conv2d_input(_nchw(x).shape, _nchw(w), _nchw(dy), padding=w.shape[1] // 2))


class ReferencePrimitives:
    """See `Primitives` for what each one does."""

    def stem(self, images: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        _store(_conv(images, w, stride=2), out, stats)

    def stem_backward(self, images: Tensor, dy: Tensor, dw: Tensor) -> None:
        _weight_gradient(images, dy, dw, stride=2)

    def max_pool(self, x: Tensor, norm: Norm, out: Tensor, winner: Tensor, stats: Stats | None) -> None:
        padded = F.pad(_read(x, norm), (0, 0, 1, 1, 1, 1), value=-1.0)
        largest, place = padded.unfold(1, 3, 2).unfold(2, 3, 2).flatten(4).max(4)
        winner.copy_(place)
        _store(largest, out, stats)

    def max_pool_backward(self, x: Tensor, norm: Norm, winner: Tensor, dy: Tensor, sink: Sink) -> None:
        da = F.pad(torch.zeros_like(_wide(x)), (0, 0, 1, 1, 1, 1))
        for place in range(9):
            da[:, place // 3 :: 2, place % 3 :: 2][:, : dy.shape[1], : dy.shape[2]] += dy * (winner == place)
        _read_backward(x, norm, da[:, 1:-1, 1:-1], sink)

    def conv1x1(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        _store(_conv(_read(x, norm), w), out, stats)

    def conv1x1_backward(self, x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink) -> None:
        _weight_gradient(_read(x, norm), dy, dw)
        _read_backward(x, norm, _data_gradient(x, w, dy), sink, add=True)

    def conv3x3(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        _store(_conv(_read(x, norm), w), out, stats)

    def conv3x3_backward(self, x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink) -> None:
        _weight_gradient(_read(x, norm), dy, dw)
        _read_backward(x, norm, _data_gradient(x, w, dy), sink)

    def mean_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(_nhwc(F.avg_pool2d(_nchw(_read(x, norm)), 2)))

    def mean_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        spread = _wide(dy).repeat_interleave(2, 1).repeat_interleave(2, 2) / 4
        _read_backward(x, norm, F.pad(spread, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2)), sink)

    def project(self, x: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        _store(_conv(x, w), out, stats)

    def project_backward(self, x: Tensor, w: Tensor, dy: Tensor, dw: Tensor, dx: Tensor) -> None:
        _weight_gradient(x, dy, dw)
        dx.copy_(_data_gradient(x, w, dy))

    def global_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(_read(x, norm).mean((1, 2)))

    def global_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        _read_backward(x, norm, dy[:, None, None] / (x.shape[1] * x.shape[2]), sink)

    def norm_backward(self, x: Tensor, stats: Stats, g: Tensor, sum_g: Tensor, sum_gx: Tensor) -> None:
        xhat = (x - stats.mean) * (stats.var + EPSILON).rsqrt()
        g.copy_(g - (sum_g + xhat * sum_gx) / x.shape[:3].numel())
