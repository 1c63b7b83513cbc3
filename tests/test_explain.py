import html.parser
import importlib.util
import itertools
import re
import sys
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import fusejit
from fusejit.report.diagram import Diagram

X = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
W = np.ones((128, 32), np.float32)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer(w, x):
    hidden = np.tanh(x @ w)
    return (hidden * hidden).sum()


def recurrent(h, xs, w):
    return fusejit.scan(lambda h, x: (np.tanh(h @ w + x), None), h, xs)[0]


def unrolled(x):
    for i, _ in enumerate(itertools.repeat(None, 2500)):
        x = np.sin(x) * 1.01
        x = x + (i + 2) * x
    return x


class Page(html.parser.HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.markup, self.tags, self.attributes, self.text = report._repr_html_(), set(), set(), ""
        self.feed(self.markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data

    def drawn(self, kind):
        """The label of each box or frame of this class. The picture has to be well-formed XML."""
        svg = ElementTree.fromstring(re.search("<svg.*</svg>", self.markup, re.DOTALL)[0])
        groups = [
            group for group in svg.findall(".//{*}g") if set(kind.split()) <= set(group.get("class").split())
        ]
        return [" ".join(text.text for text in group.findall("{*}text")) for group in groups]


def test_a_kernel_lists_its_ops_and_its_traffic():
    report = fusejit.explain(softmax, X)

    (kernel,) = report.kernels
    assert kernel.ops == ["max", "subtract", "exp", "sum", "divide"]
    assert report.bytes_moved == kernel.bytes_moved == 2 * X.nbytes
    # Two reductions read it, three ufuncs read and write it, and each row's two totals are written and read.
    assert report.numpy_bytes_moved == 8 * X.nbytes + 4 * len(X) * X.itemsize
    assert "define void @kernel" in kernel.source
    assert "kernel:" in kernel.assembly
    assert str(report).startswith("softmax: 1 kernel on cpu\nMoves 65.5 kB; NumPy, op by op, moves 263 kB")


def test_cuda_code_needs_no_gpu():
    report = fusejit.explain(lambda x: x * 2 + 1, X, backend="cuda")

    assert ".entry" in report.kernels[0].assembly
    assert all(part in Page(report).text for part in ("numba.cuda source", "PTX", ".entry"))


def test_explaining_changes_nothing():
    def step(x):
        x += rng.random()

    rng, x, before = np.random.default_rng(0), np.zeros(4), fusejit.stats()
    report = fusejit.explain(step, x)

    assert not x.any()
    assert rng.random() == np.random.default_rng(0).random()
    assert fusejit.stats() == before
    assert report.retrace_reason is None


def test_a_fallback_gives_its_cause():
    report = fusejit.explain(lambda x: np.array(x.data), X)

    assert not report.kernels
    assert all("attribute .data" in text for text in (report.fallback, str(report), Page(report).text))


def test_an_error_of_the_function_is_raised():
    with pytest.raises(ValueError, match="broadcast"):
        fusejit.explain(lambda x, w: x + w, X, W)


def test_a_fallback_after_an_error_in_the_trace_is_reported():
    compiled = fusejit.jit(lambda x: len(b"".join([x])))
    with pytest.warns(fusejit.FallbackWarning):
        compiled(X)
    assert "test_explain.py" in fusejit.explain(compiled, X).fallback


def test_each_split_gives_its_cause():
    def function(x, w):
        y = np.exp(np.sort(x @ w))
        return y * 2 if y.sum() > 0 else y

    report, line = fusejit.explain(function, X, W), function.__code__.co_firstlineno

    assert report.library_calls == ["sort"]
    for text in (str(report), Page(report).text):
        assert f"sort (test_explain.py:{line + 1}) is not fused in: it is a library call" in text
        assert f"Python needs the value computed at test_explain.py:{line + 2}" in text


def test_arrows_follow_the_data_across_a_branch():
    def function(x):
        y = np.exp(x)
        return np.sin(y) if y.sum() > 0 else y

    arrows = Diagram(fusejit.explain(function, X)).arrows
    assert [start.lines[0] for start, end in arrows if end.lines[0] == "sin"] == ["exp"]


def test_equal_functions_keep_their_own_lines():
    first = fusejit.jit(lambda x: np.cos(x) + 1)
    second = fusejit.jit(lambda x: np.cos(x) + 1)
    first(X)

    (kernel,) = fusejit.explain(second, X).kernels
    assert [source.line for source in kernel.lines] == [second.function.__code__.co_firstlineno]


def test_a_pullback_reports_what_it_holds():
    report = fusejit.explain(fusejit.vjp(lambda x: np.exp(x + 1), X)[1], X)

    assert [kernel.ops for kernel in report.kernels] == [["multiply"]]
    assert report.saved_bytes == X.nbytes


def test_a_gradient_reports_its_saved_values_and_stages():
    report = fusejit.explain(fusejit.grad(layer), W, X)

    (saved,) = report.saved
    assert (saved.shape, saved.nbytes, saved.origin.split()[0]) == ((64, 32), 64 * 32 * 4, "matmul")
    stages = {stage.name: str(stage) for stage in report.stages}
    assert list(stages) == ["traced", "fused", "inner gradient", "expanded", "fused again"]
    assert "= fused(" not in stages["traced"] and "= fused(" in stages["fused"]
    assert "subtract" not in stages["fused"] and "subtract" in stages["inner gradient"]


def test_a_loop_counts_every_step():
    h, xs, w = np.ones((64, 128)), np.ones((10, 64, 128)), np.ones((128, 128))
    report = fusejit.explain(recurrent, h, xs, w)

    (kernel,) = [kernel for kernel in report.kernels if "tanh" in kernel.ops]
    assert kernel.launches == 10
    assert report.bytes_moved == 10 * (w.nbytes + 2 * h.nbytes + kernel.bytes_moved)
    assert Page(report).drawn("cluster loop") == ["scan, 10 steps"]


def test_methods_and_keywords_name_their_inputs():
    class Model:
        @fusejit.jit
        def apply(self, x, *, parts):
            return x * parts["gain"]

    page = Page(fusejit.explain(Model().apply, X, parts={"gain": X[0]}))
    assert sorted(page.drawn("end")) == [
        "parts['gain'] float32[128]",
        "result float32[64, 128]",
        "x float32[64, 128]",
    ]


def test_the_page_boxes_kernels_and_tells_forward_from_backward():
    page = Page(fusejit.explain(fusejit.grad(layer), W, X))

    assert page.drawn("cluster kernel") == ["kernel 0", "kernel 1", "kernel 2"]
    assert page.drawn("op forward") == ["matmul", "tanh"]
    assert "subtract" in page.drawn("op backward")
    assert "matmul" in page.drawn("op backward")
    assert "hidden = np.tanh(x @ w)" in page.text
    assert '<span class="k">return</span>' in page.markup


HOSTILE = "</pre></text><script>alert(1)</script>"


def test_names_keys_and_source_text_are_escaped():
    def function(parts):
        return sum(np.exp(part) for part in parts.values())  # </span><img src=x onerror=alert(1)>

    function.__qualname__ = HOSTILE
    keys = ["<script>", '"] a -> b [href="x', "&lt; \\N \\", "\0\n\ud800"]
    page = Page(fusejit.explain(function, {key: X + k for k, key in enumerate(keys)}))

    assert HOSTILE in page.text and "# </span><img src=x onerror=alert(1)>" in page.text
    assert {f"parts[{key!r}] float32[64, 128]" for key in keys[:3]} <= set(page.drawn("end"))
    assert page.tags.isdisjoint({"script", "img", "a", "link", "iframe"})
    assert page.attributes.isdisjoint({"src", "href", "xlink:href", "onerror"})
    assert "url(" not in page.markup and "@import" not in page.markup


def test_a_hostile_file_name_and_cause_are_escaped():
    code = compile("lambda x: np.array(x.data) if x.ndim == 1 else (x @ x.T) + 1", "<img src=x>.py", "eval")
    for argument in (X, X[0]):
        page = Page(fusejit.explain(eval(code), argument))
        assert "<img src=x>.py:1" in page.text and "img" not in page.tags


def test_the_page_does_without_its_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygments.lexers", None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    page = Page(fusejit.explain(softmax, X))

    assert "fusejit[notebook]" in page.text and "e = np.exp(x - x.max(" in page.text
    assert "svg" not in page.tags


def test_the_kernels_of_one_line_fold_whatever_their_sizes():
    def shrinking(x):
        for _ in range(60):
            x = fusejit.barrier(x[1:] + x[:-1])
        return x

    report = fusejit.explain(shrinking, X[0])
    page = Page(report)

    assert len(report.kernels) == 60
    assert len(page.drawn("node")) == 4 and page.drawn("op") == [
        f"60 add line {report.kernels[0].lines[0].line}"
    ]
    assert "60 alike" in str(report)


def mixture(logits, means, factors, x):
    weights = logits - np.log(np.exp(logits).sum())
    scales = np.log(abs(np.linalg.det(factors)))
    z = (x - means[:, None]) @ factors
    scores = (weights + scales)[:, None] - 0.5 * (z * z).sum(-1)
    top = scores.max(0)
    spread = np.sort(means, 0).std(0).sum() + np.cumsum(logits).var() + np.linalg.inv(factors).max()
    return spread - np.mean(top + np.log(np.exp(scores - top).sum(0)))


MIXTURE = np.arange(13.0), np.eye(13, 8), np.eye(8) + np.zeros((13, 1, 1)), np.ones((20_000, 8))


def test_the_dearest_steps_come_first_and_the_rest_fold_into_their_lines():
    report = fusejit.explain(fusejit.grad(mixture, (0, 1, 2)), *MIXTURE)
    page, first = Page(report), mixture.__code__.co_firstlineno

    heads = [line for line in str(report).splitlines() if re.match(r"\S.* of the time", line)]
    assert re.match(r"loop over \d+ blocks: about 9\d%", heads[0]) and "cheaper steps" in heads[-1]
    assert len(report.steps) > 20 > len(str(report).split("\n\n"))
    assert page.drawn("cluster loop")[0].startswith("loop over")
    assert any(re.fullmatch(rf"\d+ cheap steps .* line {first + 6}", x) for x in page.drawn("op backward"))
    assert "more step" not in page.text + str(report)


def carried(x):
    level = 0.0
    for i in range(len(x)):
        for j in range(x.shape[1]):
            level = np.tanh(0.5 * level + x[i, j])
    return level


def test_loops_are_shown_as_loops_in_both_directions():
    report, first = fusejit.explain(fusejit.grad(carried), np.ones((50, 60))), carried.__code__.co_firstlineno

    titles = [f"loop, line {first + k}{way}" for way in ("", ", backward") for k in (2, 3)]
    assert Page(report).drawn("cluster loop") == titles
    assert re.search(
        rf"\n  loop at test_explain.py:{first + 2}.*\n    loop at \S+:{first + 3}: .*tanh", str(report)
    )


@pytest.mark.parametrize(
    ("function", "argument", "hint"),
    [
        (softmax, X[:2, :8], "call costs more than its work"),
        (carried, np.ones((900, 900)), "runs on one core"),
        (lambda x: np.linalg.inv(x) * 2, np.eye(500, dtype="f"), "inv at test_explain.py"),
        (lambda x: np.sort(np.sin(x[:, None] - x))[:, 5], np.ones(2000, "f"), "because sort needs all of it"),
        (softmax, np.ones((1000, 2000), "f")[:, ::2], "x is a view that skips elements"),
        (softmax, np.ones((1000, 1000)), "float32 is up to twice as fast"),
    ],
)
def test_a_report_says_what_would_help(function, argument, hint):
    report = fusejit.explain(function, argument)

    assert any(hint in each for each in report.advice) and hint in Page(report).text
    assert fusejit.explain(softmax, np.ones((1000, 1000), "f")).advice == []


@pytest.mark.slow
def test_ten_thousand_ops_fold_into_a_short_report():
    report = fusejit.explain(unrolled, X)
    page = Page(report)

    assert sum(len(kernel.ops) for kernel in report.kernels) == 10_000
    assert "10,000 ops" in str(report) and len(str(report).splitlines()) < 20
    assert len(page.drawn("node")) < 10 and len(page.markup) < 200_000


def test_a_python_loop_is_one_box_and_so_is_its_gradient():
    def decayed(x):
        total = 0.0
        for row in np.tile(x, (50, 1)):
            total = 0.5 * total + np.sin(row).sum()
        return total

    for function in (decayed, fusejit.grad(decayed)):
        report = fusejit.explain(function, X)

        assert "native loop" in str(report) and "native loop" in Page(report).text
        assert len(Page(report).drawn("node")) < 12
        assert "library call" not in str(report)


def with_python_calls(x):
    y = np.exp(x) + 1
    print(f"y is {y}")
    return np.sin(np.sort_complex(y).real) * 2


def test_a_call_that_runs_in_python_is_a_step_between_the_kernels(capsys):
    report = fusejit.explain(with_python_calls, np.ones(8))
    line = with_python_calls.__code__.co_firstlineno

    assert report.python_calls == ["print", "np.sort_complex"]
    assert capsys.readouterr().out == ""
    for shown in (repr(report), re.sub("<[^>]*>", "", report._repr_html_().rpartition(">Kernels<")[2])):
        steps = rf"kernel 0.*print:? test_explain.py:{line + 2}; not compiled.*"
        assert re.search(rf"{steps}np.sort_complex:? test_explain.py:{line + 3};.*kernel 1", shown, re.DOTALL)
    assert "2 calls in Python" in repr(report) and "Split" not in repr(report)
    arrows = {(a.lines[0], b.lines[0]) for a, b in Diagram(report).arrows}
    assert {("add", "print"), ("add", "np.sort_complex")} <= arrows


def test_python_calls_in_loops_and_without_any_kernel():
    def unrolled(x):
        for k in range(3):
            print(k, x)

    def scanned(x):
        return fusejit.scan(lambda total, each: (print(total) or total + each, None), 0.0, x)[0]

    alone, inside = (fusejit.explain(f, np.ones(4)) for f in (unrolled, scanned))

    assert "print, 3 times: test_explain.py" in repr(alone) and "print, 3 times" in alone._repr_html_()
    assert (inside.python_calls, inside.library_calls) == (["print"], [])
    assert re.search(r"scan.*\n    print: test_explain.py:\d+; not compiled", repr(inside), re.DOTALL)
