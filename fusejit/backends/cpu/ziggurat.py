"""The usual path of NumPy's normal sampler, inline and without its branch on the sign.

That path takes one word and scales it by a layer's width. The widths are learnt by asking the sampler.
Any other word is handed back to it, so the stream is NumPy's.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from fusejit.backends.cpu.generators import sampler_address

NORMAL = "random_standard_normal"
LAYERS = 256
TEXT = """
@widths = private constant [256 x i64] [WIDTHS]
@bounds = private constant [256 x i64] [BOUNDS]
; A generator's words: its state, then its functions for 64 bits, 32 bits and a double.
define internal i64 @next_word(ptr %bits) alwaysinline nounwind {
  %state = load ptr, ptr %bits
  %next.at = getelementptr ptr, ptr %bits, i64 1
  %next = load ptr, ptr %next.at
  %word = call i64 %next(ptr %state)
  ret i64 %word
}
; `held` has the real generator, a word, and whether that word is still to be given.
define internal i64 @word_again(ptr %held) nounwind {
  %flag.at = getelementptr i64, ptr %held, i64 2
  %flag = load i64, ptr %flag.at
  %is.due = icmp ne i64 %flag, 0
  br i1 %is.due, label %again, label %fresh
again:
  store i64 0, ptr %flag.at
  %word.at = getelementptr i64, ptr %held, i64 1
  %word = load i64, ptr %word.at
  ret i64 %word
fresh:
  %bits = load ptr, ptr %held
  %new = call i64 @next_word(ptr %bits)
  ret i64 %new
}
define internal double @double_through(ptr %held) nounwind {
  %bits = load ptr, ptr %held
  %state = load ptr, ptr %bits
  %next.at = getelementptr ptr, ptr %bits, i64 3
  %next = load ptr, ptr %next.at
  %u = call double %next(ptr %state)
  ret double %u
}
define internal double @rare_normal(ptr %sampler, ptr %bits, i64 %word) noinline cold nounwind {
  %held = alloca {ptr, i64, i64}
  %proxy = alloca [5 x ptr]
  %h0 = insertvalue {ptr, i64, i64} {ptr null, i64 0, i64 1}, ptr %bits, 0
  %h1 = insertvalue {ptr, i64, i64} %h0, i64 %word, 1
  store {ptr, i64, i64} %h1, ptr %held
  store [5 x ptr] [ptr null, ptr @word_again, ptr null, ptr @double_through, ptr null], ptr %proxy
  store ptr %held, ptr %proxy
  %x = call double %sampler(ptr %proxy)
  ret double %x
}
define internal double @normal(ptr %sampler, ptr %bits) alwaysinline nounwind {
  %word = call i64 @next_word(ptr %bits)
  %layer = and i64 %word, 255
  %upper = lshr i64 %word, 9
  %size = and i64 %upper, 4503599627370495
  %bound.at = getelementptr i64, ptr @bounds, i64 %layer
  %bound = load i64, ptr %bound.at
  %is.inside = icmp ult i64 %size, %bound
  br i1 %is.inside, label %usual, label %rare
usual:
  %width.at = getelementptr double, ptr @widths, i64 %layer
  %width = load double, ptr %width.at
  %real = sitofp i64 %size to double
  %x = fmul double %real, %width
  %x.bits = bitcast double %x to i64
  %sign.bit = and i64 %word, 256
  %sign = shl i64 %sign.bit, 55
  %signed = xor i64 %x.bits, %sign
  %result = bitcast i64 %signed to double
  ret double %result
rare:
  %other = call double @rare_normal(ptr %sampler, ptr %bits, i64 %word)
  ret double %other
}
"""


def _sampled(layer: int, size: int, is_negative: bool) -> tuple[float, bool]:
    """NumPy's draw from the word with these parts, and whether it needed no more than that word."""
    words, uniforms = [size << 9 | is_negative << 8 | layer], list[float]()

    def uniform(state: int) -> float:
        uniforms.append(0.5 if layer == 0 else 0.0)
        return uniforms[-1]

    functions = (
        ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(lambda state: words.pop() if words else 2),
        ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(uniform),
    )
    word, double = (ctypes.cast(function, ctypes.c_void_p) for function in functions)
    bits = (ctypes.c_void_p * 5)(None, word, None, double, None)
    draw: float = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(sampler_address(NORMAL))(bits)
    return draw, not uniforms


@functools.cache
def normal_text() -> str:
    widths = np.array([_sampled(layer, 1, False)[0] for layer in range(LAYERS)])
    bounds = []
    for layer, width in enumerate(widths):
        # A little inside the layer above. It counts only if the sampler agrees.
        bound = int(min(widths[layer - 1] / width, 1) * (2**52 - 2**20))
        bounds.append(bound * (_sampled(layer, bound, True) == (-bound * width, True)))
    tables = (", ".join(f"i64 {x}" for x in table) for table in (widths.view(np.int64).tolist(), bounds))
    return TEXT.replace("WIDTHS", next(tables)).replace("BOUNDS", next(tables))
